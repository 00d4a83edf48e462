defmodule Tenport.Handles.Collector.Heap do
  @moduledoc false
  # Collects the calling process, just after a request of its own has gone.
  #
  # A call with many tensors makes much garbage, and a collection on the way to the next one would
  # keep the device waiting. So its caller is collected while the device works, and left with room.

  @many_tensors 128
  # What Nx and Tenport allocate for one tensor of a call, with a margin.
  @words_a_tensor 512
  @most_words 2 ** 21

  @doc "The size of the heap, less the room that a call with so many tensors leaves in it."
  @spec words(non_neg_integer()) :: non_neg_integer()
  def words(tensors), do: max(elem(Process.info(self(), :total_heap_size), 1) - room(tensors), 0)

  @doc "`type` is the collection that the device's memory needs, if any."
  @spec collect(:major | :minor | nil, non_neg_integer()) :: term()
  def collect(type, tensors) do
    case room(tensors) do
      0 ->
        type && :erlang.garbage_collect(self(), type: type)

      words ->
        {_, own} = Process.info(self(), :min_heap_size)
        Process.flag(:min_heap_size, max(own, words))
        :erlang.garbage_collect(self(), type: type || :minor)
        Process.flag(:min_heap_size, own)
    end
  end

  defp room(tensors) when tensors < @many_tensors, do: 0

  # Room would count against a limit.
  defp room(tensors) do
    case Process.info(self(), :garbage_collection) |> elem(1) |> Keyword.fetch!(:max_heap_size) do
      %{size: 0} -> min(tensors * @words_a_tensor, @most_words)
      _ -> 0
    end
  end

  @doc """
  The BEAM counts tokens as binaries. Once a process keeps more of those than its allowance, every
  other collection is a major one. So the allowance follows `words`, and with nil is its own again.
  """
  @spec allow_for_tokens(non_neg_integer() | nil) :: term()
  def allow_for_tokens(nil) do
    if own = Process.delete(__MODULE__), do: Process.flag(:min_bin_vheap_size, own)
  end

  def allow_for_tokens(words) do
    own = Process.get(__MODULE__) || elem(Process.info(self(), :min_bin_vheap_size), 1)
    Process.put(__MODULE__, own)
    Process.flag(:min_bin_vheap_size, max(own, words))
  end
end
