defmodule Tenport.MemoryReturnTest do
  use Tenport.Case
  alias Tenport.{Error, Safetensors}

  defp held(server) do
    {:ok, memory} = Tenport.memory(server: server)
    {memory.live_handles, memory.live_bytes}
  end

  defp collected(server), do: with(:ok <- Tenport.collect(server: server), do: held(server))
  defp agent, do: start_supervised!({Agent, fn -> nil end}, id: make_ref())
  defp elsewhere(fun), do: Task.await(Task.async(fn -> fun.() && :ok end), :infinity)

  test "a process that has gone quiet gives back what it dropped" do
    server = own_server()
    new = fn -> Tensor.ones([1000], server: server) end
    [maker, receiver, veteran, hoarder, ticker, keeper] = for _ <- 1..6, do: agent()
    update = &Agent.update(&1, &2, :infinity)

    update.(keeper, fn _ -> new.() end)
    update.(maker, fn _ -> Tensor.numel(new.()) end)
    elsewhere(fn -> with x <- new.(), do: update.(receiver, fn _ -> Tensor.numel(x) end) end)
    update.(hoarder, fn _ -> {Enum.to_list(1..200_000), new.()} end)
    for pid <- [veteran, ticker], do: update.(pid, fn _ -> new.() end)
    eventually(fn -> held(server) == {4, 16_000} end)

    update.(hoarder, &elem(&1, 0))
    for pid <- [veteran, ticker], do: update.(pid, fn _ -> nil end)
    eventually(fn -> Agent.get(ticker, &is_nil/1) and held(server) == {1, 4000} end)
    assert Agent.get(keeper, &Tensor.item(Tensor.sum(&1))) == 1000.0
  end

  test "many handles are swept a slice at a time, and none is missed" do
    server = own_server()
    holder = agent()
    x = Tensor.new(0, server: server)
    Agent.update(holder, fn _ -> for n <- 1..20_000, do: Tensor.add(x, n) end, :infinity)
    for _ <- 1..4, do: :ok = Tenport.collect(server: server)
    Agent.update(holder, &Enum.take_every(&1, 1000))
    eventually(fn -> live(server) == 21 end)

    assert Agent.get(holder, &Enum.map(&1, fn y -> Tensor.item(y) end)) ==
             Enum.to_list(1..20_000//1000)

    assert Tensor.item(x) == 0
  end

  test "a large result does not pile up in a process with a large heap" do
    server = own_server()
    ballast = Enum.to_list(1..500_000)
    x = Tensor.ones([4_000_000], server: server)
    last = Enum.reduce(1..100, x, fn _, x -> Tensor.add(x, 1) end)
    assert {Tensor.item(Tensor.reduce_max(last)), length(ballast)} == {101.0, 500_000}
    assert {:ok, %{peak_bytes: peak}} = Tenport.memory(server: server)
    assert peak < 40 * 16_000_000
  end

  test "a state of many tensors does not pile up, and its caller's limits stand" do
    for flags <- [[], [max_heap_size: 400_000]] do
      server = own_server()
      step = Tenport.jit(&Tenport.Tree.map(&1, fn x -> Tensor.add(x, 1) end))
      state = Map.new(1..160, &{"w#{&1}", Tensor.full([25_000], &1 / 1, server: server)})
      step.(state)

      elsewhere(fn ->
        Enum.each(flags, fn {name, value} -> Process.flag(name, value) end)
        before = Process.info(self(), :min_heap_size)
        last = Enum.reduce(1..60, state, fn _, state -> step.(state) end)
        assert Process.info(self(), :min_heap_size) == before
        for n <- 1..160, do: assert(Tensor.item(Tensor.mean(last["w#{n}"])) == n + 60)
      end)

      assert {:ok, %{peak_bytes: peak}} = Tenport.memory(server: server)
      assert peak < 20 * 16_000_000
    end
  end

  test "a call that fails after its handles were made leaves nothing" do
    server = own_server()
    x = Tensor.new([1.0, 2.0], server: server)
    take = Tenport.jit(&for(n <- 1..3, do: Tensor.add(Tensor.take(&1, &2), n)))

    Tenport.scope(fn ->
      assert_refused(:invalid_argument, "5", fn -> take.(x, Tensor.new([5], server: server)) end)
      found = take.(x, Tensor.new([1], server: server))
      assert Enum.map(found, &Tensor.to_list/1) == [[3.0], [4.0], [5.0]]
    end)

    assert {_, 8} = collected(server)
    assert Tensor.to_list(x) == [1.0, 2.0]
  end

  test "a compiled function keeps nothing alive that was in its arguments" do
    server = own_server()
    x = Tensor.ones([1000], server: server)
    use = Tenport.jit(fn x, %{layer: layer} -> layer.(x) end)
    echo = Tenport.jit(fn x, layer -> {layer.(x), layer} end)
    wrap = Tenport.jit(fn x, layer -> {x, &layer.(&1)} end)
    read = Tenport.jit(&{Tensor.add(&1, Tensor.from_buffer(&2)), &2})
    keyed = Tenport.jit(&Tensor.add(&1, hd(Map.keys(&2))))

    for n <- 1..2 do
      elsewhere(fn ->
        w = Tensor.multiply(x, n)
        layer = &Tensor.add(&1, w)
        {:ok, buffer} = Tenport.buffer(Tensor.to_binary(w), [1000], :f32, server: server)

        for _ <- 1..2 do
          {y, back} = echo.(x, layer)
          {z, same} = read.(x, buffer)
          {_, wrapped} = wrap.(x, layer)
          assert Tensor.item(Tensor.mean(wrapped.(x))) == n + 1
          assert same == buffer
          compiled = use.(x, %{layer: Tenport.jit(layer)})

          for y <- [y, z, back.(x), compiled, use.(x, %{layer: layer}), keyed.(x, %{w => 0})],
              do: assert(Tensor.item(Tensor.mean(y)) == n + 1)
        end
      end)

      assert collected(server) == {1, 4000}
    end

    w = Tensor.ones([1000], server: server)
    layer = %{layer: fn x -> send(self(), :traced) && Tensor.add(x, w) end}
    for _ <- 1..2, do: use.(x, layer) && Tenport.collect(server: server)
    assert_received :traced
    refute_received :traced
    :ok = Tenport.free(w)
    assert_refused(:freed, [], fn -> use.(x, layer) end)
    assert collected(server) == {1, 4000}
    Tenport.Port.Request.alive({x, use, echo, wrap, read, keyed, layer})
  end

  @tag :tmp_dir
  test "a load or a plugin call that fails leaves no ids to sweep", %{tmp_dir: folder} do
    server = own_server()
    %{collector: %{ranges: ranges}} = Tenport.Server.connection(server)
    missing = Path.join(folder, "missing.safetensors")

    for _ <- 1..20 do
      assert_refused(:file_error, [], fn -> Safetensors.load(missing, server: server) end)
      assert_refused(:plugin_error, [], fn -> Tenport.call("sleep", [], server: server) end)
    end

    assert :ets.info(ranges, :size) == 0
  end

  for seed <- 1..2 do
    @tag :tmp_dir
    @tag seed: seed
    test "memory returns to its start after random work, seed #{seed}", context do
      for device <- devices() do
        :rand.seed(:exsss, context.seed)
        server = own_server(device: device)
        start = held(server)
        path = Path.join(context.tmp_dir, "saved.safetensors")
        quiet = agent()
        seed = :rand.uniform(1000)

        elsewhere(fn ->
          :rand.seed(:exsss, seed)
          actions = actions(server, path, quiet)
          first = for n <- 1..3, do: Tensor.full([4, 4], n / 4, server: server)

          Enum.reduce(Enum.shuffle(actions ++ actions ++ actions), first, fn action, pool ->
            [x, y | rest] = Enum.shuffle(pool)
            made = action.(x, y)
            assert length(Tensor.to_list(made)) == 4
            Enum.take([made, x, y | rest], 5)
          end)

          assert held(server) != start
        end)

        Agent.update(quiet, fn _ -> nil end)
        eventually(fn -> held(server) == start end)
      end
    end
  end

  # Each makes a tensor from two, and leaves those alive.
  defp actions(server, path, quiet) do
    loss = &Tensor.sum(Tensor.tanh(Tensor.matmul(&1, &2)))
    scaled = Tenport.jit(&Tensor.multiply(&1, Tensor.new(1 - &2)))
    applied = Tenport.jit(& &2.(&1))
    step = Tenport.jit(&Tensor.add(&1, Tensor.take(&1, &2)), donate: [0], scalars: [1])
    following = Tenport.jit(&Tensor.add(&1, Tensor.from_buffer(&2)))
    buffer = &elem(Tenport.buffer(Tensor.to_binary(&1), [4, 4], :f32, server: server), 1)
    failing = fn x, fun -> assert(match?({:error, _}, Error.attempt(fun))) && x end

    [
      &Tensor.tanh(Tensor.add(&1, &2)),
      fn x, _ -> scaled.(x, :rand.uniform()) end,
      fn x, y -> applied.(x, &Tensor.multiply(&1, Tensor.exp(y))) end,
      fn x, y -> Tenport.jit(&Tensor.matmul(&1, Tensor.multiply(y, 0.25))).(x) end,
      fn x, _ -> step.(Tensor.negate(x), 1) end,
      fn x, _ -> failing.(x, fn -> step.(x, 9) end) end,
      fn x, _ -> failing.(x, fn -> step.(x, 2 ** 70) end) end,
      fn x, y -> failing.(x, fn -> Tenport.jit(&Tensor.item(Tensor.add(&1, y))).(x) end) end,
      fn x, y -> elem(Tenport.value_and_grad(x, &loss.(&1, y)), 1) end,
      fn x, y -> elem(Tenport.value_and_grad(x, Tenport.jit(&loss.(&1, y))), 1) end,
      fn x, y ->
        w = Tensor.parameter(x)
        :ok = Tensor.backward(loss.(w, y))
        Tensor.grad(w)
      end,
      fn x, y -> following.(x, buffer.(y)) end,
      fn x, y ->
        [a, b] = Enum.map([x, y], buffer)
        {:ok, command} = Tenport.run_kernel("add", [a, b], b)
        :ok = Tenport.wait(command)
        Tensor.from_buffer(b)
      end,
      fn x, y ->
        :ok = Safetensors.save(path, %{x: x, y: y})
        Safetensors.load(path, server: server)["y"]
      end,
      fn x, _ -> failing.(x, fn -> Safetensors.load(path <> "x", server: server) end) end,
      fn x, _ -> Tensor.to(Tenport.call("doubled", [x])["twice"], x.device) end,
      fn x, _ ->
        Error.attempt(fn -> Tenport.call("sleep", [0.02], server: server, timeout: 0) end)
        Error.attempt(fn -> Tenport.call("doubled", [x], timeout: 0) end)
        x
      end,
      fn x, y -> Tenport.scope(fn -> Tensor.sin(Tensor.matmul(x, y)) end) end,
      fn x, y -> Task.await(Task.async(fn -> Tensor.max(x, y) end), :infinity) end,
      fn x, y ->
        {_, monitor} = spawn_monitor(fn -> exit(Tensor.numel(scaled.(y, 0.5))) end)
        receive(do: ({:DOWN, ^monitor, _, _, 16} -> x))
      end,
      fn x, y -> Agent.get_and_update(quiet, &{&1 || x, Tensor.cos(y)}, :infinity) end
    ]
  end
end
