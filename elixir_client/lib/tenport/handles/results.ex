defmodule Tenport.Handles.Results do
  @moduledoc false
  # Requests whose results are tensors.

  alias Tenport.{Dtype, Error}
  alias Tenport.Calls.Shape
  alias Tenport.Handles.{Handle, Scope}
  alias Tenport.Port.{Connection, Request}

  @type type :: {Shape.t(), Dtype.t(), String.t()}

  @cached_signatures 8192

  @doc "`send` gets the first id, sends the request, and returns the types of the new tensors."
  @spec make(Connection.t(), non_neg_integer(), (non_neg_integer() -> [type()])) ::
          [Tenport.Tensor.t()]
  def make(connection, most, send) do
    {tensors, nil} = make_with(connection, most, &{send.(&1), nil})
    tensors
  end

  @spec make_with(Connection.t(), non_neg_integer(), (non_neg_integer() -> {[type()], result})) ::
          {[Tenport.Tensor.t()], result}
        when result: term()
  def make_with(connection, most, send) do
    reserve(connection, most, 0, fn first, make ->
      {types, result} = send.(first)
      {make.(types, []), result}
    end)
  end

  @doc "As `Handle.reserve/4`. The function that `send` gets makes tensors from their types."
  @spec reserve(Connection.t(), non_neg_integer(), non_neg_integer(), send) :: result
        when result: term(),
             send: (non_neg_integer(), ([type()], [Handle.t()] -> [Tenport.Tensor.t()]) -> result)
  def reserve(connection, most, operands, send) do
    Handle.reserve(connection, most, operands, fn first, make ->
      send.(first, fn types, replaced ->
        tensors(make.(Enum.map(types, &bytes/1), replaced), types)
      end)
    end)
  end

  @doc "New handles as tensors, which the caller's scope owns."
  @spec tensors([Handle.t()], [type()]) :: [Tenport.Tensor.t()]
  def tensors(handles, types) do
    Scope.note(handles)
    :lists.zipwith(&tensor/2, handles, types)
  end

  # Built as a map, so that Tenport.Tensor can use this module while it compiles.
  defp tensor(handle, {shape, dtype, device}) do
    %{
      __struct__: Tenport.Tensor,
      handle: handle,
      shape: shape,
      dtype: dtype,
      device: device,
      number?: false
    }
  end

  @doc "Sends `[name, first | arguments]`, and waits for the types of the tensors that it made."
  @spec call([Handle.t(), ...], non_neg_integer(), String.t(), list()) :: [Tenport.Tensor.t()]
  def call(handles, count, name, arguments) do
    connection = Handle.connection!(handles, name)
    make(connection, count, &types(Request.call(connection, [name, &1 | arguments], handles)))
  end

  @spec types(list()) :: [type()]
  def types(described) do
    # A copy, so that a tensor does not keep the reply's whole frame alive.
    for [shape, dtype, device] <- described,
        do: {shape, Dtype.parse!(dtype), :binary.copy(device)}
  end

  @spec bytes(type()) :: non_neg_integer()
  def bytes({shape, dtype, _device}), do: Shape.size(shape) * Dtype.size(dtype)

  @spec handle!(term(), String.t() | atom()) :: Handle.t()
  def handle!(%{__struct__: Tenport.Tensor, handle: handle}, _name), do: handle
  def handle!(other, name), do: Error.invalid!("#{name}: expected a tensor", other)

  @doc "What the server said of an earlier request with this key, or nil."
  @spec recall(Connection.t(), term()) :: term()
  def recall(connection, key),
    do: Handle.on_tables(fn -> :ets.lookup_element(connection.signatures, key, 2, nil) end)

  @spec remember(Connection.t(), term(), term()) :: true
  def remember(%{signatures: table}, key, value) do
    Handle.on_tables(fn ->
      if :ets.info(table, :size) >= @cached_signatures, do: :ets.delete_all_objects(table)
      :ets.insert(table, {key, value})
    end)
  end
end
