defmodule Tenport.InteropTest do
  use Tenport.Case
  alias Tenport.Wire

  @compile {:no_warn_undefined, [:python, :telemetry]}

  test "a plain Erlang caller" do
    libs =
      Enum.map_join([:elixir, :tenport], ":", &Path.dirname(Path.expand(Application.app_dir(&1))))

    {output, 0} =
      System.cmd("escript", [root("examples/erlang_caller.escript")], env: [{"ERL_LIBS", libs}])

    assert output =~ "[22.0,32.0]\nshape_mismatch: reshape: cannot reshape [2, 2]"
  end

  @tag skip: :code.where_is_file(~c"erlport.app") == :non_existing && "needs ErlPort on ERL_LIBS"
  test "ErlPort reaches the same engine with the same messages" do
    options = [
      python: to_charlist(System.fetch_env!("TENPORT_PYTHON")),
      python_path: to_charlist(root("python_port"))
    ]

    {:ok, python} = :python.start_link(options)

    ask = fn message, payload ->
      body = IO.iodata_to_binary(Wire.encode("t", message, payload))
      Enum.map(:python.call(python, :"tenport.bridge", :request, [body]), &Wire.decode/1)
    end

    assert [["t", "ok", _]] =
             ask.(["tensor", 1, [2], :f32, "cpu", 8], Tenport.Dtype.pack([4, -1], :f32))

    assert [["t", "ok", _]] = ask.(["op", 2, 1, "sqrt", %{}, [1], nil, false], nil)
    assert [["t", "data", 0, bytes]] = ask.(["read", 2, nil], nil)
    assert Tenport.Dtype.unpack(bytes, :f32) == [2.0, :nan]
    assert [["t", "error", "freed", _]] = ask.(["read", 9, nil], nil)
  end

  @tag skip:
         :code.where_is_file(~c"telemetry.app") == :non_existing && "needs telemetry on ERL_LIBS"
  test "telemetry events" do
    {:ok, _} = Application.ensure_all_started(:telemetry)

    events =
      for name <- [
            [:request, :stop],
            [:compile, :stop],
            [:memory],
            [:server, :start],
            [:server, :stop]
          ],
          do: [:tenport | name]

    :ok = :telemetry.attach_many(self(), events, &__MODULE__.forward/4, self())
    handler = self()
    on_exit(fn -> :telemetry.detach(handler) end)

    server = own_server()
    x = Tenport.jit(&Tensor.exp/1).(Tensor.zeros([2], server: server))
    assert_receive {[:server, :start], _, %{server: ^server}}

    assert_receive {[:request, :stop], %{duration: duration},
                    %{server: ^server, request: "run", awaited?: true}}

    assert_receive {[:compile, :stop], %{steps: 1, duration: compiling},
                    %{server: ^server, device: "cpu"}}

    assert 0 < compiling and compiling < duration
    assert_receive {[:memory], %{live_bytes: bytes}, %{server: ^server}}, 30_000
    assert bytes in [8, 16] and Tensor.to_list(x) == [1.0, 1.0]
    assert_refused(:server_down, [], fn -> Tenport.call("die", [], server: server) end)
    assert_receive {[:server, :stop], _, %{server: ^server, reason: "exited with status 137"}}
  end

  def forward([:tenport | event], measurements, metadata, to),
    do: send(to, {event, measurements, metadata})

  test "mix tenport.doctor" do
    doctor =
      &System.cmd("mix", ["tenport.doctor"],
        env: [{"MIX_ENV", "test"} | &1],
        stderr_to_stdout: true
      )

    assert {output, 0} = doctor.([{"TENPORT_DEVICE", "cpu"}])
    assert output =~ ~r/found +Elixir.*found +numpy.*a test product is right/s
    assert {output, 1} = doctor.([{"TENPORT_PYTHON", "/no/python"}])
    assert output =~ ~r{MISSING.*/no/python.*fix:}s
  end
end
