defmodule Tenport.NodesTest do
  use Tenport.Case

  # A name server of the test's own, on loopback, which ends when its input closes.
  setup do
    {:ok, socket} = :gen_tcp.listen(0, ip: {127, 0, 0, 1})
    {:ok, number} = :inet.port(socket)
    :gen_tcp.close(socket)
    script = "epmd -address 127.0.0.1 -port #{number} & read -r line; kill $!"
    Port.open({:spawn_executable, "/bin/sh"}, args: ["-c", script])

    eventually(fn ->
      match?({_, 0}, System.cmd("epmd", ~w(-port #{number} -names), stderr_to_stdout: true))
    end)

    flags = [
      "--name",
      "main@127.0.0.1",
      "--cookie",
      "test#{:rand.uniform(2 ** 60)}",
      "--erl",
      "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
    ]

    %{run: &run_script(flags ++ &1, [{"ERL_EPMD_PORT", "#{number}"}])}
  end

  test "servers and pools across nodes", %{run: run} do
    assert run.([
             "-pa",
             Application.app_dir(:tenport, "ebin"),
             "elixir_client/test/support/cluster.exs"
           ]) =~ "4 tests, 0 failures"
  end

  test "the data-parallel example", %{run: run} do
    assert [_, accuracy] = Regex.run(~r/^accuracy: (.*)$/m, run.(["examples/data_parallel.exs"]))
    assert String.to_float(accuracy) >= 0.95
  end
end
