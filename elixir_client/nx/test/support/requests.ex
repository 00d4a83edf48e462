defmodule Tenport.Nx.Requests do
  @moduledoc false

  import ExUnit.Assertions

  @doc "What this process sends to the server during `fun`, as `{:call | :cast, verb}`."
  def requests(fun) do
    {:module, _} = Code.ensure_loaded(Tenport.Port.Request)
    parent = self()

    tracer =
      spawn_link(fn -> receive do: (:report -> send(parent, Process.info(self(), :messages))) end)

    for name <- [:call, :cast, :overlap],
        do: :erlang.trace_pattern({Tenport.Port.Request, name, 4}, true, [:local])

    :erlang.trace(self(), true, [:call, tracer: tracer])
    fun.()
    :erlang.trace(self(), false, [:call])
    ref = :erlang.trace_delivered(self())
    assert_receive {:trace_delivered, _, ^ref}, 5000
    send(tracer, :report)
    assert_receive {:messages, calls}, 5000
    for {:trace, _, :call, {_, kind, [_, [verb | _] | _]}} <- calls, do: {kind, verb}
  end
end
