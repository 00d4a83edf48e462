defmodule Tenport.Wire do
  @moduledoc false
  # The bodies of frames. The port adds the length.

  alias Tenport.Port.Msgpack

  @raw 0xC1

  @spec version() :: pos_integer()
  def version, do: 1

  @spec encode(binary() | integer() | nil, list(), binary() | nil) :: iodata()
  def encode(tag, message, payload \\ nil)

  def encode(tag, message, nil) do
    head = if is_binary(tag), do: Msgpack.bytes(tag), else: Msgpack.encode(tag)
    [Msgpack.array(length(message) + 1), head | Msgpack.items(message)]
  end

  def encode(tag, message, payload) do
    header = encode(tag, message, nil)
    [<<@raw, IO.iodata_length(header)::16>>, header, payload]
  end

  @doc "The message, with its payload as a last element if it has one."
  @spec decode(binary()) :: list()
  def decode(<<@raw, size::16, header::binary-size(size), payload::binary>>),
    do: Msgpack.decode(header) ++ [payload]

  def decode(body), do: Msgpack.decode(body)

  @doc "Whether it is an `ok` reply to a caller. Its value is not read."
  @spec ok?(binary()) :: boolean()
  def ok?(<<_array, 0xC4, size, _tag::binary-size(size), 0xA2, "ok", _::binary>>), do: true
  def ok?(_other), do: false

  @doc "The tag alone, which is all that routing needs."
  @spec tag(binary()) :: binary() | nil
  def tag(<<@raw, _size::16, header::binary>>), do: tag(header)
  def tag(<<_array, 0xC4, size, tag::binary-size(size), _::binary>>), do: tag
  def tag(_event), do: nil
end
