defmodule Tenport.Tracing.Jit.Donation do
  @moduledoc false
  # A call that gives up some of its operands. It either gives its results or raises with those
  # operands whole, so it waits for the server, and lets go of them only once that has said yes.

  alias Tenport.Error
  alias Tenport.Handles.Handle
  alias Tenport.Port.{Connection, Request}

  # A call that took no more than this share of the timeout is trusted to end in twice as long.
  @quick 0.25

  @doc """
  `call` is the arguments of a `run`. `pace` holds the microseconds that the last call took, or 0.

  A caller that timed out during a write in place would have neither the old values nor the new, so
  it waits for the end of one. To keep to a timeout, the server writes in place only for a quick
  function that begins in good time. Any other call works on copies, if there is room for them.
  """
  @spec run(Connection.t(), list(), [Handle.t(), ...], :atomics.atomics_ref(), term()) :: :ok
  def run(%{timeout: :infinity} = connection, call, donated, _pace, hold),
    do: give_up(donated, Request.call(connection, ["consume" | call] ++ [true], hold))

  def run(%{timeout: timeout} = connection, call, donated, pace, hold) do
    deadline = now() + 1000 * timeout
    left = fn -> max(div(deadline - now(), 1000), 0) end
    ask = &Request.call(connection, [&1 | call] ++ [&2], hold, timeout: left.())
    clock = Request.call(connection, ["ping"])
    {last, start} = {:atomics.exchange(pace, 1, 0), now()}
    latest = clock + deadline - start - round(2 * @quick * 1000 * timeout)
    quick? = last > 0 and last <= @quick * 1000 * timeout

    with nil <- if(quick?, do: in_place(ask, latest, donated)),
         :no_room <- on_copies(connection, ask, donated),
         do: run(%{connection | timeout: :infinity}, call, donated, pace, hold)

    :atomics.put(pace, 1, now() - start + 1)
  end

  @doc "As `run/5` with no timeout. Gives the scalars that came with the reply."
  @spec run_and_read(Connection.t(), list(), [Handle.t(), ...], term()) :: list()
  def run_and_read(connection, call, donated, hold) do
    [spared, scalars] = Request.call(connection, ["consume_and_read" | call], hold)
    give_up(donated, spared)
    scalars
  end

  defp in_place(ask, latest, donated) do
    if spared = ask.("consume_by", latest), do: give_up(donated, spared)
  end

  defp on_copies(connection, ask, donated) do
    case Error.attempt(fn -> ask.("consume", false) end) do
      {:error, %{code: :out_of_memory}} ->
        :no_room

      {:error, error} ->
        raise error

      spared ->
        ids = Handle.retire(without(donated, spared))
        Request.tell(%{connection | timeout: :infinity}, ["release", ids], donated)
    end
  end

  defp give_up(donated, spared) do
    Handle.retire(without(donated, spared))
    :ok
  end

  defp now, do: System.monotonic_time(:microsecond)

  defp without(handles, []), do: handles

  defp without(handles, ids) do
    ids = MapSet.new(ids)
    Enum.reject(handles, &(&1.id in ids))
  end
end
