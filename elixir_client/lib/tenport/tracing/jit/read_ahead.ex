defmodule Tenport.Tracing.Jit.ReadAhead do
  @moduledoc false
  # A donating call waits for a reply. If a scalar of the last one was read, as a loss is, that
  # reply brings this call's scalars too, and reading them takes no second round trip.

  alias Tenport.Handles.Handle

  @typedoc "What a scalar's handle has: its trace's flag, and its bytes if they came ahead."
  @type t :: {:atomics.atomics_ref(), binary() | nil}

  @doc "Whether a scalar has been read since this was last asked."
  @spec wanted?(:atomics.atomics_ref()) :: boolean()
  def wanted?(flag), do: :atomics.exchange(flag, 1, 0) == 1

  @doc "`found` has a position among `tensors` and the bytes there, for each that came."
  @spec attach([Tenport.Tensor.t()], :atomics.atomics_ref(), list()) :: [Tenport.Tensor.t()]
  def attach(tensors, flag, found) do
    Enum.with_index(tensors, fn
      %{shape: [], handle: handle} = scalar, at ->
        bytes = Enum.find_value(found, fn [i, bytes] -> i == at and bytes end)
        %{scalar | handle: %{handle | ahead: {flag, bytes}}}

      tensor, _at ->
        tensor
    end)
  end

  @doc "Notes a read, and gives the bytes if they are here."
  @spec read(Handle.t()) :: binary() | nil
  def read(%{ahead: nil}), do: nil

  def read(%{ahead: {flag, bytes}}) do
    :atomics.put(flag, 1, 1)
    bytes
  end
end
