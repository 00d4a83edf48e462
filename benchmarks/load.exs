# Load at two sizes with the memory left behind, and how promptly faults are handled.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

alias Tenport.Tensor

one = Tensor.new(1)
{:ok, %{os_pid: pid}} = Tenport.info()
ps = &String.trim(elem(System.cmd("ps", ["-o", "#{&2}=", "-p", "#{&1}"]), 0))
milliseconds = &div(elem(:timer.tc(&1), 0), 1000)

report = fn title, work ->
  time = milliseconds.(work)
  :ok = Tenport.collect()
  {:ok, %{live_handles: handles}} = Tenport.memory()
  python = div(String.to_integer(ps.(pid, "rss")), 1024)

  IO.puts(
    "| #{title} | #{time} | #{handles} | #{python} | #{div(:erlang.memory(:total), 2 ** 20)} |"
  )
end

IO.puts("| Load | Time, ms | Handles left | Python, MiB | BEAM, MiB |")
IO.puts("| --- | ---: | ---: | ---: | ---: |")
ask = fn n -> 1 = Tensor.item(Tensor.add(one, n)) - n end
report.("Baseline", fn -> ask.(0) end)

for scale <- [1, 10] do
  {requests, tasks, callers} = {100_000 * scale, 10_000 * scale, 1000 * scale}

  report.("#{requests} requests from one process", fn ->
    ^requests = Tensor.item(Enum.reduce(2..requests, one, fn _, x -> Tensor.add(x, one) end))
  end)

  report.("#{tasks} short Tasks", fn -> Stream.run(Task.async_stream(1..tasks, ask)) end)

  report.("#{callers} callers at once, 10 answers each", fn ->
    1..callers
    |> Enum.map(&Task.async(fn -> for n <- 1..10, do: ask.(&1 * n) end))
    |> Task.await_many(:infinity)
  end)
end

# A second VM, whose server is inside a product that takes many seconds on a CPU.
child = """
{:ok, _} = Application.ensure_all_started(:tenport)
{:ok, info} = Tenport.info()
x = Tenport.Tensor.ones([8000, 8000], dtype: :f64, device: "cpu")
IO.puts("\#{System.pid()} \#{info.os_pid}")
Tenport.Tensor.to_binary(Tenport.Tensor.matmul(x, x))
"""

arguments = ["-pa", Application.app_dir(:tenport, "ebin"), "-e", child]

port =
  Port.open({:spawn_executable, System.find_executable("elixir")}, [:binary, args: arguments])

[beam, python] = receive do: ({^port, {:data, line}} -> String.split(line))
Process.sleep(1500)

gone =
  milliseconds.(fn ->
    {_, 0} = System.cmd("kill", ["-9", beam])
    Enum.find(Stream.interval(1), fn _ -> ps.(python, "state") in ["", "Z"] end)
  end)

IO.puts("\nPython was gone #{gone} ms after kill -9 on its VM.")

x = Tensor.ones([4000, 4000], dtype: :f64, device: "cpu")
{:ok, _} = Tenport.info()
Tensor.matmul(x, x)
Tensor.matmul(x, x)
{:ok, marker} = Tenport.submit("marker")
late = milliseconds.(fn -> {:error, %{code: :timeout}} = Tenport.wait(marker, 100) end)
IO.puts("A timeout of 100 ms fired after #{late} ms.")

{_, 0} = System.cmd("kill", ["-9", "#{pid}"])

again =
  milliseconds.(fn ->
    Enum.find(
      Stream.repeatedly(&Tenport.info/0),
      &match?({:ok, %{os_pid: new}} when new != pid, &1)
    )
  end)

IO.puts("A new server answered #{again} ms after kill -9 on the old one.")
