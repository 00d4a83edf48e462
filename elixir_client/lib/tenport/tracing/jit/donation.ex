defmodule Tenport.Tracing.Jit.Donation do
  @moduledoc false
  # A call that gives up some of its operands. It either gives its results or raises with those
  # operands whole, so it waits for the server, and lets go of them only once that has said yes.

  alias Tenport.Error
  alias Tenport.Handles.Handle
  alias Tenport.Port.Request
  alias Tenport.Tracing.Jit.{ReadAhead, Trace}

  # A call that took no more than this share of the timeout is trusted to end in twice as long.
  @quick 0.25

  @doc """
  `call` is the arguments of a `run`, and `make` makes its results from the handles that they are
  about to replace. Gives those results, and the scalars that came with the reply.

  A caller that timed out during a write in place would have neither the old values nor the new, so
  it waits for the end of one. To keep to a timeout, the server writes in place only for a quick
  function that begins in good time. Any other call works on copies, if there is room for them.
  """
  @spec run(Trace.t(), list(), [Handle.t(), ...], term(), ([Handle.t()] -> results)) ::
          {results, list()}
        when results: term()
  def run(
        %{handle: %{connection: %{timeout: :infinity} = connection}} = trace,
        call,
        donated,
        hold,
        make
      ) do
    ask = &Request.overlap_and_read(connection, &1, hold, fn -> make.(donated) end)

    if ReadAhead.wanted?(trace.read) do
      {results, [spared, scalars]} = ask.(["consume_and_read" | call])
      give_up(donated, spared)
      {results, scalars}
    else
      {results, spared} = ask.(["consume" | call] ++ [true])
      give_up(donated, spared)
      {results, []}
    end
  end

  def run(%{handle: %{connection: connection}, pace: pace}, call, donated, hold, make) do
    in_time(connection, call, donated, pace, hold)
    {make.([]), []}
  end

  # `pace` holds the microseconds that the last call took, or 0.
  defp in_time(%{timeout: timeout} = connection, call, donated, pace, hold) do
    deadline = now() + 1000 * timeout
    left = fn -> max(div(deadline - now(), 1000), 0) end
    ask = &Request.call(connection, [&1 | call] ++ [&2], hold, timeout: left.())
    clock = Request.call(connection, ["ping"])
    {last, start} = {:atomics.exchange(pace, 1, 0), now()}
    latest = clock + deadline - start - round(2 * @quick * 1000 * timeout)
    quick? = last > 0 and last <= @quick * 1000 * timeout

    with nil <- if(quick?, do: in_place(ask, latest, donated)),
         :no_room <- on_copies(connection, ask, donated) do
      patient = %{connection | timeout: :infinity}
      give_up(donated, Request.call(patient, ["consume" | call] ++ [true], hold))
    end

    :atomics.put(pace, 1, now() - start + 1)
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
