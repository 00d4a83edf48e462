# Run by nodes_test.exs in a VM of its own, which is distributed and has no Python.
Application.put_env(:tenport, :python, "/no/python")
python = System.fetch_env!("TENPORT_PYTHON")
System.delete_env("TENPORT_PYTHON")
{:ok, _} = Application.ensure_all_started(:tenport)
ExUnit.start(capture_log: true, timeout: 300_000)
Application.put_env(:tenport, :python_of_peers, python)

defmodule Tenport.ClusterTest do
  use Tenport.Case
  alias Tenport.Pool

  defp peer do
    arguments = ~w(-kernel inet_dist_use_interface {127,0,0,1} -setcookie #{Node.get_cookie()})c

    {:ok, peer, node} =
      :peer.start_link(%{name: :peer.random_name(), host: ~c"127.0.0.1", args: arguments})

    :ok = :erpc.call(node, :code, :add_paths, [:code.get_path()])

    :ok =
      :erpc.call(node, Application, :put_env, [
        :tenport,
        :python,
        Application.fetch_env!(:tenport, :python_of_peers)
      ])

    {:ok, _} = :erpc.call(node, Application, :ensure_all_started, [:tenport])
    {peer, node}
  end

  test "a node with no Python uses a server on another" do
    {_, node} = peer()
    server = {Tenport.Server, node}
    assert {:error, %{code: :server_down}} = Tenport.info()

    bytes = :rand.bytes(5_000_000)
    assert Tensor.to_binary(Tensor.from_binary(bytes, [5_000_000], :u8, server: server)) == bytes
    x = Tensor.new([1.0, 2.0], server: server)
    slope = Tenport.jit(fn x -> elem(Tenport.value_and_grad(x, &Tensor.dot(&1, &1)), 1) end)

    answers =
      Task.async_stream(1..50, &Tensor.to_list(slope.(Tensor.multiply(x, &1))),
        max_concurrency: 50,
        timeout: :infinity
      )

    assert Enum.to_list(answers) == for(n <- 1..50, do: {:ok, [2.0 * n, 4.0 * n]})
    assert_refused(:shape_mismatch, "reshape", fn -> Tensor.reshape(x, [3]) end)

    {:ok, %{os_pid: pid}} = Tenport.info(server: server)
    System.cmd("kill", ["-9", "#{pid}"])
    eventually(fn -> match?({:error, %{code: :stale_handle}}, Tenport.read(x)) end)
    assert Tensor.item(Tensor.new(7, server: server)) == 7
  end

  test "a handle that is sent to another node is refused there by name" do
    {_, node} = peer()
    x = Tensor.new([1], server: {Tenport.Server, node})
    theirs = :erpc.call(node, Tensor, :new, [[2]])

    assert {:error, %{code: :stale_handle, message: message}} =
             :erpc.call(node, Tenport, :read, [x])

    assert message =~ "another node"
    assert_refused(:stale_handle, "another node", fn -> Tensor.add(x, theirs) end)
    assert Tensor.to_list(:erpc.call(node, Function, :identity, [x])) == [1]
  end

  test "a tensor moves between servers, and a lost node's tensors are freed" do
    [{_, host}, {lost, guest}] = [peer(), peer()]
    server = {Tenport.Server, host}

    mine =
      Tensor.to(Tensor.new([[1.5, :nan]], dtype: :bf16, server: {Tenport.Server, guest}),
        server: server
      )

    assert {node(Tensor.server(mine)), mine.dtype} == {host, :bf16}

    keep =
      ":persistent_term.put(:kept, for(n <- 1..9, do: Tenport.Tensor.new(n, server: server)))"

    :erpc.call(guest, Code, :eval_string, [keep, [server: server]])
    eventually(fn -> live(server) == 10 end)
    :peer.stop(lost)
    eventually(fn -> live(server) == 1 end)
    assert Tensor.to_list(mine) == [[1.5, :nan]]
    assert {:error, %{code: :server_down}} = Tenport.info(server: {Tenport.Server, guest})
  end

  test "a pool finds its members on other nodes, and routes to the least busy" do
    [{lost, a}, {_, b}] = [peer(), peer()]

    for {node, devices} <- [{a, ["cpu"]}, {b, ["cpu", "cpu"]}],
        do:
          {:ok, _} =
            :erpc.call(node, Supervisor, :start_child, [
              Tenport.Supervisor,
              {Pool, name: :pool, devices: devices}
            ])

    eventually(fn -> length(Pool.members(:pool)) == 3 end)

    nested =
      Pool.run(:pool, fn x -> Pool.run(:pool, fn y -> Pool.run(:pool, &[x, y, &1]) end) end)

    assert Enum.sort(nested) == Pool.members(:pool)

    :peer.stop(lost)
    eventually(fn -> length(Pool.members(:pool)) == 2 end)
    assert Pool.run(:pool, &{node(&1), Tensor.item(Tensor.new(3, server: &1))}) == {b, 3}
    assert_refused(:server_down, "no members", fn -> Pool.run(:nothing, & &1) end)
  end
end
