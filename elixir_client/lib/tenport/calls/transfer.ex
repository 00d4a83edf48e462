defmodule Tenport.Calls.Transfer do
  @moduledoc false
  # Bytes to and from the server. They go in chunks, because one large frame stalls the whole VM.

  alias Tenport.{Dtype, Error}
  alias Tenport.Calls.Shape
  alias Tenport.Handles.{Handle, Results}
  alias Tenport.Port.{Connection, Request}
  alias Tenport.Tracing.Jit.ReadAhead

  @chunk_bytes 1024 * 1024

  @doc "Lists or a binary as the bytes of `shape`. A flat list fills any shape of its size."
  @spec bytes!(term(), Shape.t(), Dtype.t(), String.t()) :: binary()
  def bytes!(data, shape, dtype, name) when is_binary(data) do
    needed = Shape.size(shape) * Dtype.size(dtype)

    if byte_size(data) != needed,
      do: mismatch!(name, shape, dtype, "#{needed} bytes", byte_size(data))

    data
  end

  def bytes!(data, shape, dtype, name) do
    {found, values} = Error.within(name, fn -> Shape.flatten!(data) end)

    if length(values) != Shape.size(shape) or (length(found) > 1 and found != shape),
      do:
        mismatch!(
          name,
          shape,
          dtype,
          "#{Shape.size(shape)} values",
          "shape #{Error.brief(found)}"
        )

    Error.within(name, fn -> Dtype.pack(values, dtype) end)
  end

  @spec mismatch!(String.t(), Shape.t(), Dtype.t(), String.t(), term()) :: no_return()
  defp mismatch!(name, shape, dtype, needed, got),
    do:
      Error.raise!(
        :shape_mismatch,
        "#{name}: #{dtype}#{Error.brief(shape)} takes #{needed}, got #{got}"
      )

  @doc "Makes a tensor or a buffer. A small one on a device that is known to work needs no reply."
  @spec create(Connection.t(), String.t(), integer(), Results.type(), binary()) :: Results.type()
  def create(connection, kind, id, {shape, dtype, device}, data) do
    message = [kind, id, shape, dtype, device, byte_size(data)]
    key = {:create, device, dtype, length(shape)}

    case byte_size(data) in 1..@chunk_bytes and Results.recall(connection, key) do
      known when is_binary(known) ->
        Request.cast(connection, message, nil, data)
        {shape, dtype, known}

      _ ->
        [{_, _, known} = type] = Results.types(upload(connection, message, id, data, nil))
        Results.remember(connection, key, known)
        type
    end
  end

  @doc "Sends `message` with the first chunk, and waits for the answer to the last."
  @spec upload(Connection.t(), list(), integer(), binary(), term()) :: term()
  def upload(connection, message, id, <<head::binary-size(@chunk_bytes), rest::binary>>, hold)
      when rest != <<>> do
    Request.cast(connection, message, hold, head)
    upload(connection, ["chunk", id], id, rest, hold)
  end

  def upload(connection, message, _id, data, hold),
    do: Request.call(connection, message, hold, payload: data)

  @spec read(Handle.t(), String.t(), non_neg_integer() | nil, timeout() | nil) :: binary()
  def read(handle, name, limit \\ nil, timeout \\ nil) do
    connection = Handle.connection!([handle], name)

    case ReadAhead.read(handle) do
      nil -> Request.call(connection, ["read", handle.id, limit], handle, timeout: timeout)
      bytes -> binary_slice(bytes, 0, limit || byte_size(bytes))
    end
  end
end
