# What the port costs, beside a bare Python echo on the same kind of port.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

defmodule Bench.Port do
  alias Tenport.Tensor

  @mebibyte 1024 * 1024
  @bulk 64 * @mebibyte

  # "e" echoes. "i" stores a chunk in a 64 MiB array, and acknowledges the last. "o" sends it back.
  @echo """
  import fcntl, os
  for end in (3, 4): fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 1 << 20)
  source, at = open(3, "rb"), 0
  while head := source.read(4):
      size, verb = int.from_bytes(head, "big") - 1, source.read(1)
      if verb == b"i":
          if at == 0: kept = memoryview(__import__("numpy").empty(#{@bulk}, "u1"))
          at = (at + source.readinto(kept[at : at + size])) % len(kept)
      if verb == b"o":
          for i in range(0, len(kept), 1 << 20): os.writev(4, [(1 << 20).to_bytes(4, "big"), kept[i : i + (1 << 20)]])
      elif at == 0:
          os.write(4, b"\\0\\0\\0\\1e")
  """

  @spec run() :: :ok
  def run do
    options = [:binary, :nouse_stdio, packet: 4, args: ["-c", @echo]]
    port = Port.open({:spawn_executable, System.fetch_env!("TENPORT_PYTHON")}, options)
    reply = fn -> receive do: ({^port, {:data, data}} -> data) end
    x = Tensor.ones([4])

    echo = median(20_000, fn -> Port.command(port, "e") && reply.() end)
    waited = median(20_000, fn -> Tensor.to_binary(Tensor.add(x, x)) end)

    IO.puts(
      "One small op, read back: #{fixed(waited)} µs, #{fixed(waited / echo)}× the bare echo's #{fixed(echo)} µs"
    )

    chain = fn ->
      Tensor.to_binary(Enum.reduce(1..100_000, x, fn _, y -> Tensor.add(y, x) end))
    end

    IO.puts("Small ops with no reply: #{round(100_000 / median(5, chain) * 1000)}k a second")

    bytes = :rand.bytes(@bulk)
    chunks = for <<chunk::binary-size(@mebibyte) <- bytes>>, do: ["i", chunk]
    bare_in = median(9, fn -> Enum.each(chunks, &Port.command(port, &1)) && reply.() end)

    bare_out =
      median(9, fn ->
        Port.command(port, "o") && IO.iodata_to_binary(for _ <- chunks, do: reply.())
      end)

    upload = fn -> Tensor.from_binary(bytes, [@bulk], :u8) end
    tensor = upload.()
    report("in", bare_in, fn -> Tenport.free(upload.()) end)
    report("out", bare_out, fn -> Tensor.to_binary(tensor) end)
  end

  defp report(direction, bare, work) do
    time = median(9, work)
    :erlang.garbage_collect()
    {:ok, %{os_pid: pid}} = Tenport.info()
    before = for process <- [System.pid(), pid], do: {process, reset_peak(process)}
    watcher = Task.async(fn -> longest_gap(now(), 0) end)
    work.()
    send(watcher.pid, :stop)
    growth = Enum.sum(for {process, start} <- before, do: status(process, "VmHWM") - start)

    IO.puts(
      "64 MiB #{direction}: #{fixed(time / 1000)} ms, #{fixed(time / bare)}× the bare pipe's #{fixed(bare / 1000)} ms; " <>
        "both sides grew by #{fixed(growth / @bulk)}× the payload; another process waited at most #{fixed(Task.await(watcher) / 1000)} ms"
    )
  end

  defp reset_peak(pid) do
    File.write!("/proc/#{pid}/clear_refs", "5")
    status(pid, "VmRSS")
  end

  defp status(pid, key) do
    [_, kibibytes] = Regex.run(~r/#{key}:\s+(\d+)/, File.read!("/proc/#{pid}/status"))
    String.to_integer(kibibytes) * 1024
  end

  defp longest_gap(last, longest) do
    receive do
      :stop -> max(longest, now() - last)
    after
      1 -> longest_gap(now(), max(longest, now() - last))
    end
  end

  defp median(count, work) do
    times = for _ <- 0..count, start = now(), work.(), do: now() - start
    times |> tl() |> Enum.sort() |> Enum.at(div(count, 2))
  end

  defp now, do: System.monotonic_time(:nanosecond) / 1000
  defp fixed(x), do: :erlang.float_to_binary(x / 1, decimals: if(x < 10, do: 2, else: 1))
end

Bench.Port.run()
