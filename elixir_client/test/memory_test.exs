defmodule Tenport.MemoryTest do
  use Tenport.Case

  setup do: %{server: own_server()}

  defp collected(server), do: with(:ok <- Tenport.collect(server: server), do: live(server))

  test "what no process holds is freed, and the rest is kept", %{server: server} do
    kept =
      Task.await(Task.async(fn -> Tensor.add(Tensor.ones([2], server: server), 1) end), :infinity)

    table = :ets.new(:holder, [])
    :ets.insert(table, {:tensor, Tensor.negate(kept)})
    assert collected(server) == 2
    assert Tensor.to_list(kept) == [2.0, 2.0]
    assert Tensor.to_list(:ets.lookup_element(table, :tensor, 2)) == [-2.0, -2.0]
    :ets.delete(table)
    assert collected(server) == 0
  end

  test "handles are swept with no call at all", %{server: server} do
    Task.await(
      Task.async(fn -> Tensor.top_k(Tensor.ones([3], server: server)) && :ok end),
      :infinity
    )

    eventually(fn -> live(server) == 0 end)
  end

  test "sweeps never free a tensor that is in use", %{server: server} do
    sweeper = Task.async(fn -> for _ <- 1..40, do: Tenport.collect(server: server) end)

    sums =
      Task.async_stream(
        1..8,
        fn _ ->
          Tensor.item(
            Enum.reduce(1..3000, Tensor.new(0, server: server), fn _, x -> Tensor.add(x, 1) end)
          )
        end,
        max_concurrency: 8,
        timeout: :infinity
      )

    assert Enum.to_list(sums) == List.duplicate({:ok, 3000}, 8)
    Task.await(sweeper, :infinity)
  end

  test "a compiled function and what it captured go with its closure", %{server: server} do
    Task.await(
      Task.async(fn ->
        w = Tensor.ones([2], server: server)
        fun = Tenport.jit(&Tensor.add(&1, w))
        assert Tensor.to_list(fun.(w)) == [2.0, 2.0]
        :ok = Tenport.free(w)
        assert collected(server) == 1
        assert Tensor.to_list(fun.(Tensor.zeros([2], server: server))) == [1.0, 1.0]
      end),
      :infinity
    )

    assert collected(server) == 0
  end

  test "scope frees what it made and did not return", %{server: server} do
    outside = Tensor.ones([2], server: server)

    {%{sum: sum}, later} =
      Tenport.scope(fn ->
        inner = Tenport.scope(fn -> outside |> Tensor.add(1) |> Tensor.add(1) end)
        send(self(), inner)
        held = Tensor.negate(inner)
        {%{sum: Tensor.sum(inner)}, fn -> held end}
      end)

    assert_received inner
    assert_refused(:freed, [], fn -> Tensor.to_list(inner) end)

    assert_raise RuntimeError, fn ->
      Tenport.scope(fn -> raise inspect(Tensor.exp(outside).shape) end)
    end

    assert collected(server) == 3

    assert Enum.map([outside, sum, later.()], &Tensor.to_list/1) == [
             [1.0, 1.0],
             6.0,
             [-3.0, -3.0]
           ]
  end

  test "a loop that never frees keeps few of its large results", %{server: server} do
    x = Tensor.ones([4_000_000], server: server)

    assert Tensor.item(Tensor.mean(Enum.reduce(1..200, x, fn _, x -> Tensor.add(x, 1) end))) ==
             201.0

    assert {:ok, %{peak_bytes: peak}} = Tenport.memory(server: server)
    assert peak < 12 * 16_000_000
  end

  test "a loop that donates a large state keeps few of its other results", %{server: server} do
    step = Tenport.jit(&{Tensor.add(&1, 1), Tensor.slice(&1, [0], [4_000_000])}, donate: [0])
    start = Tensor.zeros([20_000_000], server: server)
    state = Enum.reduce(1..40, start, fn _, state -> elem(step.(state), 0) end)
    assert {:ok, %{peak_bytes: peak}} = Tenport.memory(server: server)
    assert peak < 2 * 80_000_000 + 12 * 16_000_000
    assert Tensor.item(Tensor.reduce_min(state)) == 40.0
  end

  test "a result that comes too late is freed", %{server: server} do
    x = Tensor.ones([2], server: server)

    assert_refused(:timeout, [], fn ->
      Tenport.call("sleep", [0.2], server: server, timeout: 0)
    end)

    assert_refused(:timeout, [], fn -> Tenport.call("doubled", [x], timeout: 0) end)
    assert collected(server) == 1
    assert Tensor.to_list(x) == [1.0, 1.0]
  end

  on_each_device "idle memory does not pile up past the limit", %{device: device} do
    server = own_server(device: device, memory_limit: 16 * 2 ** 20)

    for mebibytes <- 4..10,
        do: :ok = Tenport.free(Tensor.ones([mebibytes, 2 ** 18], server: server))

    assert {:ok, %{live_bytes: 0, pooled_bytes: pooled}} = Tenport.memory(server: server)
    assert pooled <= 16 * 2 ** 20
  end

  on_each_device "a memory limit is kept, after collecting what was dropped", %{device: device} do
    server = own_server(memory_limit: 50_000_000, device: device)
    assert {:ok, %{live_bytes: 0, pooled_bytes: 0}} = Tenport.memory(server: server)
    kept = Tensor.ones([4_000_000], server: server)
    for n <- 1..5, do: assert(Tensor.item(Tensor.reduce_max(Tensor.add(kept, n))) == 1 + n)

    for too_much <- [
          fn -> Tensor.tile(kept, [3]) end,
          fn ->
            Tensor.from_binary(<<0::size(8 * 48_000_000)>>, [48_000_000], :u8, server: server)
          end
        ] do
      assert_refused(
        :out_of_memory,
        ["48000000 bytes were asked for", "34000000 are free", "50000000"],
        too_much
      )
    end

    assert Tensor.item(Tensor.mean(kept)) == 1.0
    :ok = Tenport.free(kept)
    :ok = Tenport.collect(server: server)
    :ok = Tenport.trim(server: server)
    assert {:ok, %{live_bytes: 0, pooled_bytes: 0}} = Tenport.memory(server: server)
  end

  test "out of memory is an error, and the next call works", %{server: server} do
    assert_refused(:out_of_memory, "#{2 ** 41} bytes", fn ->
      Tensor.ones([2 ** 39], server: server)
    end)

    assert Tensor.item(Tensor.ones([], server: server)) == 1.0
  end
end
