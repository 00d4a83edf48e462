defmodule Tenport.Port.Request do
  @moduledoc false
  # The caller's side of the port. A reply comes to an alias, so a late one is dropped.

  alias Tenport.{Error, Telemetry}
  alias Tenport.Port.{Callers, Connection, Spinner}
  alias Tenport.Wire

  @doc """
  Sends a request that needs no reply.

  `hold` has the handles that it names. They stay alive until the request is in the port's queue,
  and so ahead of any release.
  """
  @spec cast(Connection.t(), list(), term(), binary() | nil) :: :ok
  def cast(connection, message, hold, payload \\ nil),
    do: post(connection, Callers.number(connection), message, hold, payload)

  @doc "As `cast/4`, for a request of no caller's. It waits only for those that name its handles."
  @spec tell(Connection.t(), list(), term()) :: :ok
  def tell(connection, message, hold), do: post(connection, nil, message, hold, nil)

  defp post(connection, caller, message, hold, payload) do
    start = Telemetry.start(connection)
    write(connection, Wire.encode(caller, message, payload), deadline(connection.timeout))
    Telemetry.request(connection, start, message, false)
    __MODULE__.alive(hold)
  end

  @doc "Sends a request and gives its reply. Options: `:payload` and `:timeout`."
  @spec call(Connection.t(), list(), term(), keyword()) :: term()
  def call(connection, message, hold \\ nil, options \\ []),
    do: exchange(connection, message, hold, options, & &1.(nil))

  @doc "Sends a request, and does `work` while the server does. Gives its result, on success."
  @spec overlap(Connection.t(), list(), term(), (-> result)) :: result when result: term()
  def overlap(connection, message, hold, work) do
    exchange(connection, message, hold, [], fn await ->
      result = work.()
      await.(:unread)
      result
    end)
  end

  @doc "As `overlap/4`, but it gives the reply too."
  @spec overlap_and_read(Connection.t(), list(), term(), (-> result)) :: {result, term()}
        when result: term()
  def overlap_and_read(connection, message, hold, work),
    do: exchange(connection, message, hold, [], &{work.(), &1.(nil)})

  defp exchange(connection, message, hold, options, then) do
    deadline = deadline(options[:timeout] || connection.timeout)
    start = Telemetry.start(connection)
    caller = Callers.number(connection)
    tag = :erlang.monitor(:process, connection.pid, alias: :demonitor)

    try do
      frame =
        Wire.encode(<<caller::64, pack(tag, connection)::binary>>, message, options[:payload])

      write(connection, frame, deadline)
      then.(&await(tag, deadline, &1, connection.spinner, Spinner.start(connection.spinner)))
    rescue
      error in Error ->
        if error.code == :timeout, do: abandon(connection, caller)
        reraise error, __STACKTRACE__
    after
      :erlang.demonitor(tag, [:flush])
      flush(tag)
      Telemetry.request(connection, start, message, true)
      __MODULE__.alive(hold)
    end
  end

  @doc "Does nothing, out of the compiler's sight, so that its argument is live until here."
  @spec alive(term()) :: :ok
  def alive(_term), do: :ok

  # The caller's time is up, so this does not wait for room in the pipe.
  defp abandon(connection, caller),
    do:
      Error.attempt(fn ->
        write(connection, Wire.encode(nil, ["abandon", [caller]]), deadline(0))
      end)

  # The local form is the faster, and survives a change of this node's name.
  defp pack(tag, %{port: port}) when is_port(port), do: :erlang.term_to_binary(tag, [:local])
  defp pack(tag, _remote), do: :erlang.term_to_binary(tag)

  # For a server on another node, one process sends everything, which keeps the requests in order.
  defp write(%{port: relay} = connection, frame, deadline) when is_pid(relay) do
    GenServer.call(connection.pid, {:write, frame}, left(deadline))
  catch
    :exit, {:timeout, _} -> timeout!()
    :exit, _ -> closed!(connection)
  end

  defp write(connection, frame, :infinity) do
    Port.command(connection.port, frame)
  rescue
    ArgumentError -> closed!(connection)
  end

  # A sender that is suspended on a full pipe could not keep its deadline.
  defp write(connection, frame, deadline) do
    cond do
      Port.command(connection.port, frame, [:nosuspend]) -> true
      left(deadline) == 0 -> timeout!()
      true -> with :ok <- Process.sleep(1), do: write(connection, frame, deadline)
    end
  rescue
    ArgumentError -> closed!(connection)
  end

  defp await(tag, deadline, data, spinner, turn) do
    receive do
      {^tag, frame} ->
        if turn, do: Spinner.stop(spinner, turn)

        case (data == :unread and Wire.ok?(frame)) || Wire.decode(frame) do
          true -> :ok
          [_, "ok", value] -> value
          [_, "error", code, message] -> raise Error.from_wire(code, message)
          [_, "begun"] -> await(tag, :infinity, data, spinner, Spinner.start(spinner))
          [_, "data", 0, piece] -> append(data, piece)
          [_, "data", _left, piece] -> await(tag, deadline, append(data, piece), spinner, nil)
        end

      {:DOWN, ^tag, _, _, reason} ->
        down!(reason)
    after
      if(turn, do: 0, else: left(deadline)) ->
        await(tag, deadline, data, spinner, Spinner.spin(spinner, turn || timeout!()))
    end
  end

  defp append(nil, piece), do: piece
  defp append(data, piece), do: <<data::binary, piece::binary>>

  defp flush(tag) do
    receive do
      {^tag, _} -> flush(tag)
    after
      0 -> :ok
    end
  end

  defp deadline(:infinity), do: :infinity
  defp deadline(ms) when is_integer(ms) and ms >= 0, do: System.monotonic_time(:millisecond) + ms
  defp deadline(other), do: Error.invalid!("a timeout must be milliseconds or :infinity", other)

  defp left(:infinity), do: :infinity
  defp left(deadline), do: max(deadline - System.monotonic_time(:millisecond), 0)

  @spec timeout!() :: no_return()
  defp timeout!, do: Error.raise!(:timeout, "the server did not answer in time")

  # Waits for the connection to follow its port, so that the caller's next call gets a new one.
  @spec closed!(Connection.t()) :: no_return()
  defp closed!(connection) do
    monitor = Process.monitor(connection.pid)
    receive do: ({:DOWN, ^monitor, _, _, reason} -> down!(reason))
  end

  @spec down!(term()) :: no_return()
  defp down!({:shutdown, what}) when is_binary(what),
    do: Error.raise!(:server_down, "the Python process #{what}; the next call starts a new one")

  defp down!(_reason), do: down!({:shutdown, "has stopped"})
end
