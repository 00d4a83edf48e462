defmodule Tenport.ServerTest do
  use Tenport.Case, async: true
  import ExUnit.CaptureLog

  test "when Python dies, callers are told, handles go stale, and the next call works" do
    server = own_server()
    old = Tensor.new([1], server: server)
    double = Tenport.jit(&Tensor.add(&1, &1))
    assert Tensor.item(double.(old)) == 2
    {:ok, buffer} = Tenport.buffer([1], [1], :f32, server: server)
    {:ok, %{os_pid: pid}} = Tenport.info(server: server)

    assert_refused(:server_down, "Python process", fn ->
      Tenport.call("die", [], server: server)
    end)

    new = Tensor.new([5], server: server)
    assert Tensor.item(double.(new)) == 10
    assert {:ok, %{os_pid: other}} = Tenport.info(server: server)
    assert other != pid

    for use <- [&Tensor.item/1, &Tensor.add(new, &1), &Tensor.add(&1, new), double],
        do: assert_refused(:stale_handle, [], fn -> use.(old) end)

    assert {:error, %{code: :stale_handle}} = Tenport.submit("relu:#{buffer}:#{buffer}")
  end

  @tag skip: "cuda" not in devices() && "needs a CUDA device"
  test "an illegal access on the GPU ends in a clear error and a restart" do
    server = own_server(device: "cuda")
    old = Tensor.ones([4], server: server)

    assert_refused(:server_down, ["cuda", "CUDA_ERROR_ILLEGAL_ADDRESS"], fn ->
      Tenport.call("stray_write", [old])
      Tensor.to_list(old)
    end)

    assert Tensor.item(Tensor.sum(Tensor.ones([4], server: server))) == 4.0
    assert_refused(:stale_handle, [], fn -> Tensor.to_list(old) end)
  end

  test "servers are separate" do
    {a, b} = {own_server(), own_server()}

    assert_refused(:device_mismatch, "servers", fn ->
      Tensor.add(Tensor.new(1, server: a), Tensor.new(1, server: b))
    end)

    assert {:error, %{code: :server_down}} = Tenport.info(server: :no_such_server)
  end

  test "a server that cannot start says why" do
    assert {:error, %{code: :server_down, message: message}} =
             Tenport.info(server: own_server(python: "/no/python"))

    assert message =~ "/no/python"

    assert {:error, %{message: message}} =
             Tenport.info(server: own_server(plugins: ["no_such_module"]))

    assert message =~ "No module named 'no_such_module'"
  end

  test "plugins take tensors by reference, and their logs reach Logger" do
    server = own_server()

    assert %{"twice" => twice, "count" => 2} =
             Tenport.call("sample.doubled", [Tensor.new([1, 2], server: server)])

    assert Tensor.to_list(twice) == [2, 4]
    assert capture_log(fn -> Tenport.call("shout", ["."], server: server) end) =~ "[warning] ."
    assert_refused(:plugin_error, "own words", fn -> Tenport.call("fail", [], server: server) end)
  end

  test "stopping a server ends its Python" do
    {:ok, server} = Tenport.Server.start_link()
    {:ok, %{os_pid: pid}} = Tenport.info(server: server)
    :ok = GenServer.stop(server)
    eventually(fn -> not os_alive?(pid) end)
  end

  @tag :tmp_dir
  test "Python does not outlive a killed VM, even inside a native call", %{tmp_dir: folder} do
    assert {pid, 137} = run_stuck_vm(folder, ~S|System.cmd("kill", ["-9", System.pid()])|)
    eventually(fn -> not os_alive?(pid) end)
  end
end
