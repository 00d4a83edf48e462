# Trains on the digits across two nodes on this machine. This node needs no Python of its own.
#
#     elixir --name main@127.0.0.1 examples/data_parallel.exs
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)
Code.require_file("digits_data.exs", __DIR__)

alias Tenport.{NN, Optim, Pool, Tensor, Tree}

# On real machines, each node would start its pool in its own supervision tree.
for _ <- 1..2 do
  arguments = ~w(-kernel inet_dist_use_interface {127,0,0,1} -setcookie #{Node.get_cookie()})c

  {:ok, _, node} =
    :peer.start_link(%{name: :peer.random_name(), host: ~c"127.0.0.1", args: arguments})

  :ok = :erpc.call(node, :code, :add_paths, [:code.get_path()])
  {:ok, _} = :erpc.call(node, Application, :ensure_all_started, [:tenport])
  pool = {Pool, name: :trainers, devices: [System.get_env("TENPORT_DEVICE", "cpu")]}
  {:ok, _} = :erpc.call(node, Supervisor, :start_child, [Tenport.Supervisor, pool])
end

[leader | _] =
  servers =
  Stream.interval(10)
  |> Stream.map(fn _ -> Pool.members(:trainers) end)
  |> Enum.find(&(length(&1) == 2))

upload = fn rows, server ->
  {pixels, digits} = Enum.unzip(rows)
  {Tensor.new(pixels, server: server), Tensor.new(digits, server: server)}
end

{training, held_out} = Digits.load()

shards =
  Enum.zip_with(
    Enum.chunk_every(training, ceil(length(training) / 2)),
    servers,
    &{&2, upload.(&1, &2)}
  )

copy = fn tree, server -> Tree.map(tree, &Tensor.to(&1, server: server)) end

model = fn p, x -> x |> NN.linear(p.w1, p.b1) |> Tensor.relu() |> NN.linear(p.w2) end

gradients =
  Tenport.jit(fn p, {x, y} -> Tenport.value_and_grad(p, &NN.cross_entropy(model.(&1, x), y)) end)

optimizer = Optim.new(:adamw, rate: 0.02)

update =
  Tenport.jit(fn {params, state}, grads ->
    mean = Tree.zip_with(grads, &Tensor.mean(Tensor.stack(&1), axes: [0]))
    Optim.update(optimizer, params, mean, state)
  end)

params = %{
  w1: Tensor.normal([64, 64], seed: 1, scale: 0.18, server: leader),
  b1: Tensor.zeros([64], server: leader),
  w2: Tensor.normal([64, 10], seed: 2, scale: 0.12, server: leader)
}

IO.puts("training on #{Enum.map_join(servers, " and ", &node/1)}")

{params, _} =
  Enum.reduce(1..100, {params, Optim.init(optimizer, params)}, fn step, {params, _} = progress ->
    # Each server takes the gradient of its own shard, and the leader averages them.
    work = fn {server, shard} -> copy.(gradients.(copy.(params, server), shard), leader) end

    {losses, grads} =
      shards
      |> Task.async_stream(work, timeout: :infinity)
      |> Enum.map(&elem(&1, 1))
      |> Enum.unzip()

    if rem(step, 25) == 0,
      do:
        IO.puts(
          "step #{step}: losses #{inspect(Enum.map(losses, &Float.round(Tensor.item(&1), 4)))}"
        )

    update.(progress, grads)
  end)

{pixels, digits} = upload.(held_out, leader)

accuracy =
  model.(params, pixels) |> Tensor.argmax(axis: -1) |> Tensor.equal(digits) |> Tensor.mean()

IO.puts("accuracy: #{Float.round(Tensor.item(accuracy), 4)}")
