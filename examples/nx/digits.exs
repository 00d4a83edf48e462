# Axon trains an MLP on handwritten digits, with dropout and Adam.
#
#     elixir examples/nx/digits.exs
Code.require_file("setup.exs", __DIR__)
Code.require_file("../digits_data.exs", __DIR__)

tensors = fn rows ->
  {pixels, digits} = Enum.unzip(rows)
  {Nx.tensor(pixels), Nx.equal(Nx.new_axis(Nx.tensor(digits), -1), Nx.iota({10}))}
end

{training, held_out} = Digits.load()
batches = training |> Enum.chunk_every(64, 64, :discard) |> Enum.map(tensors)

model =
  Axon.input("pixels", shape: {nil, 64})
  |> Axon.dense(128, activation: :relu)
  |> Axon.dropout(rate: 0.2, seed: 1)
  |> Axon.dense(10, activation: :softmax)

params =
  model
  |> Axon.Loop.trainer(:categorical_cross_entropy, Polaris.Optimizers.adam(learning_rate: 5.0e-3),
    log: 22,
    seed: 1
  )
  |> Axon.Loop.run(batches, Axon.ModelState.empty(), epochs: 30)

{pixels, labels} = tensors.(held_out)
accuracy = Axon.Metrics.accuracy(labels, Axon.predict(model, params, pixels))

IO.puts(
  "\naccuracy on #{Tenport.Nx.from_nx(accuracy).device}: #{Float.round(Nx.to_number(accuracy), 4)}"
)
