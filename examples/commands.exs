# Buffers, asynchronous commands and pipelines.
#
#     elixir examples/commands.exs
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

floats = fn buffer ->
  {:ok, bytes} = Tenport.read(buffer)
  for <<x::float-little-32 <- bytes>>, do: Float.round(x, 4)
end

buffer = fn values, shape ->
  {:ok, buffer} = Tenport.buffer(values, shape, :f32)
  buffer
end

zeros = fn shape -> buffer.(List.duplicate(0, Enum.product(shape)), shape) end

{:ok, info} = Tenport.device_info()
IO.puts("device: #{info.device_name}")

three = buffer.([-1.0, 2.0, -3.0], [3])
{:ok, shape} = Tenport.shape(three)
IO.puts("shape: #{inspect(shape)}")

{:ok, marker} = Tenport.submit("run_relu")
{:ok, status} = Tenport.poll(marker)
IO.puts("#{marker} is #{status}")
:ok = Tenport.wait(marker)

{:ok, command} = Tenport.submit("relu:#{three}:#{three}")
:ok = Tenport.wait(command)
IO.puts("relu: #{inspect(floats.(three))}")

# A pipeline from strings.
[input, middle, output] = [buffer.([1, 2, 3, 4, 5], [5]), zeros.([5]), zeros.([5])]
{:ok, pipeline} = Tenport.pipeline()
:ok = Tenport.pipeline_add(pipeline, "elementwise_add:#{input}:#{middle}")
:ok = Tenport.pipeline_add(pipeline, "relu:#{middle}:#{output}")
{:ok, [_, _]} = Tenport.pipeline_run(pipeline)
{:ok, size} = Tenport.size(output)
IO.puts("pipeline: #{size} bytes, #{inspect(floats.(output))}")

# A small classifier, run twice on different inputs.
x = buffer.([1.0, -2.0], [1, 2])
w1 = buffer.([[1.0, -1.0, 0.5], [0.5, 1.0, -1.0]], [2, 3])
bias = buffer.([0.5, 0.0, -1.0], [3])
w2 = buffer.([[1.0, 0.0], [0.0, 2.0], [1.0, -1.0]], [3, 2])
[hidden, scores] = [zeros.([1, 3]), zeros.([1, 2])]

{:ok, classifier} = Tenport.pipeline()
:ok = Tenport.pipeline_add(classifier, "matmul", [x, w1], hidden)
:ok = Tenport.pipeline_add(classifier, "elementwise_add", [hidden, bias], hidden)
:ok = Tenport.pipeline_add(classifier, "relu", [hidden], hidden)
:ok = Tenport.pipeline_add(classifier, "matmul", [hidden, w2], scores)
:ok = Tenport.pipeline_add(classifier, "softmax", [scores], scores, %{axis: -1})

{:ok, _} = Tenport.pipeline_run(classifier)
IO.puts("first run: #{inspect(floats.(scores))}")
:ok = Tenport.write(x, [0.0, 1.0])
{:ok, _} = Tenport.pipeline_run(classifier)
IO.puts("second run: #{inspect(floats.(scores))}")

for b <- [three, input, middle, output, x, w1, bias, w2, hidden, scores],
    do: :ok = Tenport.free(b)

for p <- [pipeline, classifier], do: :ok = Tenport.pipeline_free(p)
{:ok, memory} = Tenport.memory()
IO.puts("bytes left: #{memory.live_bytes}")
