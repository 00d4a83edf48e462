# Times Tenport.LLM on the scenarios of llm.py, which starts this. Prints a line of JSON for each.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

defmodule Bench do
  alias Tenport.{LLM, Tensor}

  def run(%{"name" => name, "model" => model, "options" => options, "rounds" => rounds}) do
    options =
      for {key, x} <- options,
          do: {String.to_atom(key), if(is_binary(x), do: String.to_atom(x), else: x)}

    {:ok, llm} = LLM.start_link([model: model] ++ options)

    # The first round compiles. Each has prompts of its own, so none finds the last one's prefixes.
    {start, _} = :timer.tc(fn -> round(llm, hd(rounds)) end)
    timed = Enum.map(tl(rounds), &round(llm, &1))
    GenServer.stop(llm, :shutdown)
    Tenport.collect()

    report(
      name,
      Map.put(Enum.max_by(timed, & &1.tokens_per_second), :start_seconds, start / 1.0e6)
    )
  end

  defp round(llm, chats) do
    start = now()
    times = chats |> Enum.map(&Task.async(fn -> chat(llm, &1) end)) |> Task.await_many(:infinity)
    seconds = now() - start
    gaps = Enum.flat_map(times, &Enum.zip_with(tl(&1), &1, fn a, b -> a - b end))
    firsts = Enum.map(times, &(hd(&1) - start))

    %{
      tokens_per_second: Enum.sum(Enum.map(chats, & &1["answer"])) / seconds,
      decoding_per_second: (hd(chats)["answer"] - 1) / (List.last(hd(times)) - hd(hd(times))),
      first_token_ms: 1000 * quantile(firsts, 0.5),
      between_p50_ms: 1000 * quantile(gaps, 0.5),
      between_p99_ms: 1000 * quantile(gaps, 0.99)
    }
  end

  # When each piece of text came.
  defp chat(llm, %{"prompt" => prompt, "answer" => answer}) do
    options = [max_tokens: answer, temperature: 0.8, seed: hd(prompt), ignore_eos: true]
    Enum.map(LLM.stream(llm, prompt, options), fn _piece -> now() end)
  end

  # Bytes read and written in a second, by a kernel that does little else.
  def bandwidth(bytes) do
    step = Tenport.jit(&Tensor.negate/1)
    x = step.(Tensor.ones([div(bytes, 4)]))

    times =
      for _ <- 1..3 do
        Tenport.synchronize()
        start = now()
        for _ <- 1..10, do: Tenport.free(step.(x))
        Tenport.synchronize()
        now() - start
      end

    report("copy", %{bytes_per_second: 20 * bytes / Enum.min(times)})
  end

  defp report(name, figures) do
    fields = Enum.map_join(figures, ", ", fn {key, x} -> ~s("#{key}": #{x}) end)
    IO.puts(~s({"name": "#{name}", #{fields}}))
  end

  defp quantile(xs, q), do: Enum.at(Enum.sort(xs), round(q * (length(xs) - 1)))
  defp now, do: System.monotonic_time(:microsecond) / 1.0e6
end

Process.flag(:trap_exit, true)
plan = Tenport.Hub.config(hd(System.argv()))
bytes = plan["copy_bytes"]
# Each result is large enough to have its caller collected, and this process holds every prompt.
Task.await(Task.async(fn -> Bench.bandwidth(bytes) end), :infinity)
Enum.each(plan["scenarios"], &Bench.run/1)
