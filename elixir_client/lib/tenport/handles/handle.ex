defmodule Tenport.Handles.Handle do
  @moduledoc false
  # Names a value on one life of one server. The value lives while any process holds the token.

  alias Tenport.Error
  alias Tenport.Handles.{Collector, Token}
  alias Tenport.Port.{Connection, Request}

  defstruct [:id, :connection, :token, :ahead, weight: 0]

  @type t :: %__MODULE__{
          id: non_neg_integer(),
          connection: Connection.t(),
          token: Token.t(),
          ahead: Tenport.Tracing.Jit.ReadAhead.t() | nil,
          weight: non_neg_integer()
        }

  @doc """
  Makes up to `most` handles. `send` gets the first id, sends the request, and returns the size in
  bytes of each value that it made, and a result.

  The ids are tracked before the request goes, so a caller that dies or times out leaks nothing.
  """
  @spec make(Connection.t(), non_neg_integer(), (non_neg_integer() -> {[integer()], result})) ::
          {[t()], result}
        when result: term()
  def make(connection, most, send) do
    reserve(connection, most, 0, fn first, make ->
      {sizes, result} = send.(first)
      {make.(sizes, []), result}
    end)
  end

  @doc """
  As `make/3`, for a request that names so many `operands`. `send` also gets the function that makes
  the handles, from their sizes and those that they are about to replace. It calls that once the
  request has gone, with or without its reply.
  """
  @spec reserve(Connection.t(), non_neg_integer(), non_neg_integer(), send) :: result
        when result: term(), send: (non_neg_integer(), ([integer()], [t()] -> [t()]) -> result)
  def reserve(%{collector: collector} = connection, 1, operands, send) do
    {id, token} = {:atomics.add_get(connection.ids, 1, 1) - 1, Token.new()}
    on_tables(fn -> Collector.track(collector, id, token) end)

    send.(id, fn [bytes] = sizes, replaced ->
      on_tables(fn -> Collector.weigh(collector, id, bytes) end)
      Collector.charge(collector, sizes, total_weight(replaced), operands, connection.timeout)
      [new(connection, id, token, bytes)]
    end)
  end

  # One token stands in for all until the request has gone, so the server starts sooner.
  def reserve(%{collector: collector} = connection, most, operands, send) do
    {first, token} =
      {:atomics.add_get(connection.ids, 1, max(most, 1)) - max(most, 1), Token.new()}

    on_tables(fn -> Collector.track_range(collector, first, most, token) end)

    send_range(collector, first, send, fn sizes, replaced ->
      Collector.charge(collector, sizes, total_weight(replaced), operands, connection.timeout)
      handles = Enum.with_index(sizes, &new(connection, first + &2, Token.new(), &1))

      on_tables(fn ->
        Collector.track_all(collector, handles)
        Collector.untrack_range(collector, first)
      end)

      Request.alive(token)
      handles
    end)
  end

  # A request that was refused has made nothing. One that timed out may yet.
  defp send_range(collector, first, send, make) do
    send.(first, make)
  rescue
    error in Error ->
      if error.code not in [:timeout, :server_down],
        do: on_tables(fn -> Collector.untrack_range(collector, first) end)

      reraise error, __STACKTRACE__
  end

  defp new(connection, id, token, bytes),
    do: %__MODULE__{id: id, connection: connection, token: token, weight: Collector.weight(bytes)}

  defp total_weight(handles), do: Enum.reduce(handles, 0, &(&1.weight + &2))

  @doc "Runs `fun`, which uses the tables that end with a connection."
  @spec on_tables((-> result)) :: result when result: term()
  def on_tables(fun) do
    fun.()
  rescue
    ArgumentError -> Error.raise!(:server_down, "the Python process has stopped")
  end

  @doc "The one live connection that all of `handles` are on. Raises if any is freed or stale."
  @spec connection!([t(), ...], String.t() | atom()) :: Connection.t()
  def connection!([%{connection: connection} | _] = handles, name) do
    check_all(handles, connection.pid, name)
    if Connection.ended?(connection), do: stale!(name), else: connection
  end

  defp check_all([], _pid, _name), do: :ok

  defp check_all([%{token: token, connection: connection} = handle | rest], pid, name) do
    case Token.state(token) do
      :live when connection.pid == pid ->
        check_all(rest, pid, name)

      :live ->
        if Connection.ended?(connection) or not Process.alive?(pid), do: stale!(name)
        Error.raise!(:device_mismatch, "#{name}: the operands are on different servers")

      :freed ->
        Error.raise!(:freed, "#{name}: handle #{handle.id} was freed or donated")

      :foreign ->
        Error.raise!(:stale_handle, "#{name}: the handle came from another node, or from storage")
    end
  end

  @spec stale!(String.t() | atom()) :: no_return()
  def stale!(name),
    do:
      Error.raise!(
        :stale_handle,
        "#{name}: the handle's server has stopped, and its data is gone. To have it loaded again " <>
          "after each restart, keep weights in a Tenport.Resident, and a serving in Tenport.Nx.Serving"
      )

  @doc "Frees handles of one connection now. Any that is already freed is passed over."
  @spec free([t()]) :: :ok
  def free([]), do: :ok

  def free([%{connection: connection} | _] = handles),
    do: Request.tell(connection, ["free", retire(handles)], handles)

  @doc "Marks handles of one connection as freed, and gives the ids of those that were not yet."
  @spec retire([t()]) :: [non_neg_integer()]
  def retire([]), do: []

  def retire([%{connection: connection} | _] = handles) do
    live = Enum.filter(handles, &Token.retire(&1.token))
    ids = Enum.map(live, & &1.id)
    on_tables(fn -> Collector.forget(connection.collector, ids, total_weight(live)) end)
    ids
  end
end
