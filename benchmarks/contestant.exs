# Tenport's side of run.py. For each "name<TAB>folder" line on stdin it saves the inputs and the
# first results there, waits for "time" (or "profile") once they have been checked, and measures.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)
Code.require_file("workloads.exs", __DIR__)

defmodule Bench.Contestant do
  alias Tenport.{Safetensors, Tensor}

  @seconds 1.0

  @spec serve() :: :ok
  def serve do
    with line when is_binary(line) <- IO.gets("") do
      [name, folder] = line |> String.trim_trailing("\n") |> String.split("\t")
      Task.await(Task.async(fn -> measure(name, folder) && :ok end), :infinity)
      serve()
    end

    :ok
  end

  defp measure(name, folder) do
    :ok = Tenport.collect()
    :ok = Tenport.trim()
    {inputs, start} = Bench.Workloads.get(name)
    Safetensors.save(Path.join(folder, "inputs.safetensors"), inputs)
    {step, state} = start.(inputs)
    :ok = Tenport.collect()
    :ok = Tenport.trim()

    {first, {results, state}} = call(name, step, state)
    Safetensors.save(Path.join(folder, "results.safetensors"), results)
    release(results)
    IO.puts("@ #{first}")
    mode = IO.gets("")

    {_, state} = repeat(name, step, state, @seconds / 4, [])
    {times, state} = repeat(name, step, state, @seconds, [])
    {:ok, memory} = Tenport.memory()
    if mode == "profile\n", do: IO.puts(Tenport.profile(step, [state]))

    IO.puts(
      "@ #{Enum.at(Enum.sort(times), div(length(times), 2))} #{max(memory.peak_bytes, memory.live_bytes + memory.pooled_bytes)}"
    )

    {step, state}
  end

  defp repeat(_name, _step, state, left, [_, _, _ | _] = times) when left <= 0, do: {times, state}

  defp repeat(name, step, state, left, times) do
    {seconds, {results, state}} = call(name, step, state)
    release(results)
    repeat(name, step, state, left - seconds, [seconds | times])
  end

  defp call(name, step, state) do
    start = System.monotonic_time(:nanosecond)
    {results, _} = outcome = step.(state)
    if name == "sgd_step", do: Tensor.item(results["loss"]), else: :ok = Tenport.synchronize()
    {(System.monotonic_time(:nanosecond) - start) / 1.0e9, outcome}
  end

  # Python drops a result at once, by counting references. This does the same.
  defp release(results), do: for({_, tensor} <- results, do: :ok = Tenport.free(tensor))
end

Bench.Contestant.serve()
