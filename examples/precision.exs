# The same eight steps of gradient descent on every device.
#
#     elixir examples/precision.exs
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

alias Tenport.{NN, Optim, Tensor}

{:ok, devices} = Tenport.devices()
for info <- devices, do: IO.puts("found #{info.device}: #{info.device_name}")

train = fn device ->
  :ok = Tenport.require_device!(device)
  place = &(&1 |> Tensor.as_type(:f32) |> Tensor.to(device))
  input = place.(Tensor.random([32, 64], seed: 2026, scale: 0.25))
  weights = Tensor.parameter(place.(Tensor.random([64, 16], seed: 42, scale: 0.1)))
  target = place.(Tensor.zeros([32, 16]))
  loss = &NN.mse(Tensor.matmul(input, &1), target)

  IO.puts("#{device} weights: #{weights.dtype} on #{Tensor.backend(weights)}")
  IO.puts("#{device} first loss: #{Tensor.item(loss.(weights))}")

  weights =
    Enum.reduce(1..8, weights, fn _, weights ->
      Tensor.backward(loss.(weights))
      Optim.sgd(weights, rate: 0.1)
    end)

  :ok = Tenport.synchronize(device)
  IO.puts("#{device} final loss: #{Tensor.item(loss.(weights))}")
  summary = Tenport.capture("weights", weights)
  IO.puts("#{device} captured on #{summary.device}: from #{summary.min} to #{summary.max}")

  copy = weights |> Tensor.detach() |> Tensor.to("cpu")
  IO.puts("#{device} copy: #{copy.dtype} on #{copy.device}")
end

for device <- ["cpu", "cuda", "webgpu"] do
  case Tenport.device_info(device) do
    {:ok, _} -> train.(device)
    {:error, error} -> IO.puts(error.message)
  end
end
