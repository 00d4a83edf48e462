defmodule Tenport.DonationTest do
  use Tenport.Case
  alias Tenport.CustomOp

  # Large enough that the CPU compiles it, and so writes in place.
  @size 2 ** 21

  defp weights(server),
    do: %{w: Tensor.zeros([@size], server: server), n: Tensor.new(0, server: server)}

  defp advance(%{w: w, n: n}, by),
    do: %{w: w |> Tensor.multiply(1.0) |> Tensor.add(1) |> Tensor.abs(), n: Tensor.add(n, by)}

  defp steps(%{w: w, n: n}) do
    taken = Tensor.item(n)

    assert Enum.map([Tensor.reduce_min(w), Tensor.reduce_max(w)], &Tensor.item/1) == [
             taken / 1,
             taken / 1
           ]

    taken
  end

  on_each_device "a call that fails, first or later, leaves the old state", %{device: device} do
    limit = 12 * @size * 4
    server = own_server(device: device, memory_limit: limit)
    tensor = &Tensor.new(&1, server: server)
    {table, one} = {tensor.([1, 1]), tensor.(1)}

    # With no room, an op that is not waited for fails, and its result holds the error.
    crowded = fn fun ->
      :ok = Tenport.collect(server: server)
      {:ok, %{live_bytes: used}} = Tenport.memory(server: server)
      filler = Tensor.ones([div(limit - used, 4) - 3 * @size], server: server)

      try do
        fun.()
      after
        Tenport.free(filler)
      end
    end

    sum_of_ones = fn ->
      Tensor.min(Tensor.sum(Tensor.ones([4 * @size], dtype: :s32, server: server)), 1)
    end

    assert Tensor.item(sum_of_ones.()) == 1
    plainly = & &1.()

    for {body, opts, good, bad, around, code} <- [
          {&advance/2, [], 1, fn -> 3_000_000_000 end, plainly, :invalid_argument},
          {&advance/2, [scalars: [1]], 1, fn -> 3_000_000_000 end, plainly, :invalid_argument},
          {&advance(&1, Tensor.take(table, &2)), [], one, fn -> tensor.(2) end, plainly,
           :invalid_argument},
          {&advance/2, [], one, sum_of_ones, crowded, :out_of_memory},
          {&Map.put(advance(&1, &2), :more, Tensor.tile(&1.w, [4])), [], 1, fn -> 1 end, crowded,
           :out_of_memory}
        ],
        failures <- [[true, true, false, true], [false, true, false, false, true, true]] do
      step = Tenport.jit(body, [donate: [0]] ++ opts)

      Enum.reduce(failures ++ [false], {weights(server), 0}, fn fails?, {state, taken} ->
        if fails? do
          around.(fn -> assert_refused(code, [], fn -> step.(state, bad.()) end) end)
          assert steps(state) == taken
          {state, taken}
        else
          next = Map.take(step.(state, good), [:w, :n])
          assert steps(next) == taken + 1
          assert_refused(:freed, "donated", fn -> Tensor.item(state.n) end)
          {next, taken + 1}
        end
      end)

      :ok
    end
  end

  on_each_device "a tensor may be donated twice, or also be used otherwise", %{device: device} do
    new = fn -> Tensor.add(Tensor.zeros([@size], device: device), 1) end
    ends = &Enum.map(Tuple.to_list(&1), fn x -> Tensor.item(Tensor.mean(x)) end)
    both = &{Tensor.abs(Tensor.add(&1, 1)), Tensor.abs(Tensor.add(Tensor.reverse(&2), 10))}

    for donate <- [[0, 1], [0], [1], [0, 0]],
        jitted = Tenport.jit(both, donate: donate),
        _ <- 1..3 do
      x = new.()
      assert ends.(jitted.(x, x)) == [2.0, 11.0]
      assert_refused(:freed, [], fn -> Tensor.sum(x) end)
    end

    x = new.()
    capturing = Tenport.jit(&both.(&1, x), donate: [0])
    for given <- [x, new.(), new.()], do: assert(ends.(capturing.(given)) == [2.0, 11.0])

    {:ok, buffer} = Tenport.buffer(Tensor.to_binary(new.()), [@size], :f32, device: device)
    following = Tenport.jit(&both.(&1, Tensor.from_buffer(buffer)), donate: [0])
    for _ <- 1..3, do: assert(ends.(following.(Tensor.from_buffer(buffer))) == [2.0, 11.0])
  end

  on_each_device "a trace or a gradient keeps what it still needs", %{device: device} do
    square = Tenport.jit(&Tensor.multiply(&1, &1), donate: [0])
    loss = &Tensor.add(square.(square.(&1)), &1)
    x = Tensor.new(2.0, device: device)

    for fun <- [&Tenport.value_and_grad(&1, loss), Tenport.jit(&Tenport.value_and_grad(&1, loss))],
        _ <- 1..2,
        do: assert_close(fun.(x), {18, 33})

    assert Tensor.item(x) == 2.0
  end

  describe "with a timeout" do
    setup do
      server = own_server(timeout: 1000)
      # Python's start is not part of any request.
      eventually(fn -> match?({:ok, _}, Tenport.info(server: server)) end)
      %{server: server}
    end

    defp settle(server), do: eventually(fn -> Tenport.synchronize(server: server) == :ok end)

    test "a call that waits too long for its turn gives up nothing", %{server: server} do
      step = Tenport.jit(&Tensor.add(&1, 1), donate: [0])

      last =
        for n <- 0..1, reduce: Tensor.new(0, server: server) do
          x ->
            behind_a_loop(server, fn -> assert_refused(:timeout, [], fn -> step.(x) end) end)
            settle(server)
            assert Tensor.item(x) == 2 * n
            next = step.(step.(x))
            assert_refused(:freed, [], fn -> Tensor.item(x) end)
            next
        end

      :ok = Tenport.collect(server: server)
      assert {live(server), Tensor.item(step.(last))} == {2, 5}
    end

    @tag :tmp_dir
    test "nor does one that runs too long", %{tmp_dir: folder} do
      plugin = Path.join(folder, "slow.py")
      File.write!(plugin, "import time\ndef wait(x):\n    time.sleep(float(x))\n    return x\n")
      server = own_server(timeout: 1000, plugins: [plugin])
      CustomOp.register("slowly", shape: fn [x] -> x end, python: "slow.wait")
      on_exit(fn -> CustomOp.unregister("slowly") end)
      step = Tenport.jit(&Tensor.add(&1, CustomOp.call("slowly", [&2])), donate: [0])
      [x, long, short] = for n <- [1.0, 1.25, 0.0], do: Tensor.new(n, server: server)

      for _ <- 1..2 do
        assert_refused(:timeout, [], fn -> step.(x, long) end)
        settle(server)
        assert Tensor.item(x) == 1.0
      end

      # Quick calls do not make it safe, since a plugin may take any time.
      x = x |> step.(short) |> step.(short)
      assert_refused(:timeout, [], fn -> step.(x, long) end)
      settle(server)
      assert Tensor.item(x) == 1.0
    end

    @tag :tmp_dir
    test "a write in place that overruns is waited for", %{tmp_dir: folder} do
      File.write!(plugin = Path.join(folder, "host.py"), """
      import time
      from tenport.runtime.function import Function

      def stall():
          def slowly(*arguments):
              Function.start = start
              time.sleep(1.2)
              return start(*arguments)
          start, Function.start = Function.start, slowly
      """)

      server = own_server(timeout: 1000, plugins: [plugin], memory_limit: 6 * @size)
      settle(server)
      step = Tenport.jit(&Tensor.put_slice(&1, [0], &2), donate: [0])
      [one, two] = for n <- [1.0, 2.0], do: Tensor.new([n], server: server)

      # The first is quick. The second is not known to be, but has no room for a copy.
      for {size, calls} <- [{1, 3}, {@size, 0}] do
        x = Tensor.from_binary(<<0::size(size * 32)>>, [size], :f32, server: server)
        eventually(fn -> Tenport.precompile(step, [x, one]) == :ok end)
        x = Enum.reduce(1..calls//1, x, fn _, x -> step.(x, one) end)
        Tenport.call("stall", [], server: server)
        assert <<2.0::float-little-32, _::binary>> = Tensor.to_binary(step.(x, two))
      end
    end
  end

  test "a caller that dies before its turn leaves the old state, and nothing behind" do
    server = own_server()
    step = Tenport.jit(&Tensor.add(&1, 1), donate: [0])
    :ok = Tenport.free(step.(Tensor.new(0, server: server)))
    x = Tensor.new(7, server: server)

    behind_a_loop(server, fn ->
      {caller, monitor} = spawn_monitor(fn -> step.(x) end)
      await_waiting(caller)
      Process.exit(caller, :kill)
      assert_receive {:DOWN, ^monitor, _, _, _}, 10_000
    end)

    assert Tensor.item(x) == 7
    :ok = Tenport.collect(server: server)
    assert live(server) == 2
    assert Tensor.item(step.(x)) == 8
  end

  on_each_device "a scalar that is read after each call comes with the reply", %{device: device} do
    server = own_server(device: device)
    step = Tenport.jit(&{Tensor.add(&1, 1), Tensor.sum(&1), Tensor.reduce_max(&1)}, donate: [0])

    {sums, _} =
      Enum.map_reduce(0..5, Tensor.new([1, 2], server: server), fn turn, x ->
        {x, sum, most} = step.(x)
        if turn != 2, do: assert(Tensor.item(most) == 2 + turn)
        {sum, x}
      end)

    came? = for %{handle: %{ahead: {_, bytes}}} <- sums, do: bytes != nil
    assert came? == [false, true, true, false, true, true]
    assert Enum.map(sums, &Tensor.item/1) == [3, 5, 7, 9, 11, 13]
    assert Tensor.item(Tensor.add(List.last(sums), 1)) == 14
    Tenport.free(List.last(sums))
    assert %{code: :freed} = catch_error(Tensor.item(List.last(sums)))
  end
end
