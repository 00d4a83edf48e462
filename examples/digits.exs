# Trains an MLP on handwritten digits (see data/README.md), in one compiled step.
#
#     elixir examples/digits.exs
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)
Code.require_file("digits_data.exs", __DIR__)

alias Tenport.{NN, Optim, Tensor}

{epochs, batch} = {30, 64}
{training, held_out} = Digits.load()

load = fn rows ->
  rows |> Enum.unzip() |> Tuple.to_list() |> Enum.map(&Tensor.new/1) |> List.to_tuple()
end

{{pixels, labels}, {test_pixels, test_labels}} = {load.(training), load.(held_out)}

params = %{
  w1: Tensor.normal([64, 128], seed: 1, scale: :math.sqrt(2 / 64)),
  b1: Tensor.zeros([128]),
  w2: Tensor.normal([128, 10], seed: 2, scale: :math.sqrt(1 / 128)),
  b2: Tensor.zeros([10])
}

model = fn p, x -> x |> NN.linear(p.w1, p.b1) |> Tensor.relu() |> NN.linear(p.w2, p.b2) end
optimizer = Optim.new(:adamw, rate: 5.0e-3)

step =
  Tenport.jit(
    fn params, state, picks ->
      {x, y} = {Tensor.take(pixels, picks), Tensor.take(labels, picks)}
      {loss, grads} = Tenport.value_and_grad(params, &NN.cross_entropy(model.(&1, x), y))
      {params, state} = Optim.update(optimizer, params, grads, state)
      {loss, params, state}
    end,
    donate: [0, 1]
  )

IO.puts("training on #{length(training)} digits, on #{pixels.device}")

{_, params, _} =
  Enum.reduce(1..epochs, {nil, params, Optim.init(optimizer, params)}, fn epoch, progress ->
    {loss, _, _} =
      progress =
      0..(length(training) - 1)
      |> Enum.shuffle()
      |> Enum.chunk_every(batch, batch, :discard)
      |> Enum.reduce(progress, fn picks, {_, params, state} ->
        step.(params, state, Tensor.new(picks))
      end)

    if rem(epoch, 5) == 0,
      do: IO.puts("epoch #{epoch}/#{epochs}: loss #{Float.round(Tensor.item(loss), 4)}")

    progress
  end)

accuracy =
  model.(params, test_pixels)
  |> Tensor.argmax(axis: -1)
  |> Tensor.equal(test_labels)
  |> Tensor.mean()

IO.puts(
  "accuracy on #{length(held_out)} held-out digits: #{Float.round(Tensor.item(accuracy), 4)}"
)
