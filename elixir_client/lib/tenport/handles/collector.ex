defmodule Tenport.Handles.Collector do
  @moduledoc false
  # Frees the handles whose tokens the BEAM has collected.
  #
  # The BEAM cannot know that a handle holds a gigabyte. So callers count the bytes that they make,
  # and the one that crosses the threshold collects itself and waits for a sweep. That keeps the
  # releases level with the work in the stream, however far ahead of the server a caller runs.
  #
  # A sweep probes every young handle. Of the old ones, it probes the large now and then, and the
  # small a slice at a time, so that its cost does not grow with their number.

  use GenServer
  require Logger
  alias Tenport.Error
  alias Tenport.Handles.Token
  alias Tenport.Handles.Collector.{Heap, Idle}
  alias Tenport.Port.{Connection, Request}
  alias Tenport.Tracing.Cache

  defstruct [:pid, :young, :large, :small, :ranges, :counters]

  @type t :: %__MODULE__{
          pid: pid() | nil,
          young: :ets.tid(),
          large: :ets.tid(),
          small: :ets.tid(),
          ranges: :ets.tid(),
          counters: :atomics.atomics_ref()
        }

  @threshold 64 * 1024 * 1024
  # What a handle counts for at the least, so that small ones are swept too.
  @least_bytes 16 * 1024
  @large_bytes 1024 * 1024
  # A handle that has survived this many sweeps is old.
  @old_age 3
  @full_every 16
  @few_rows 128
  @slice_rows 8192
  @small_heap_words 100_000
  # A loop's state grows old within one turn, and then only a major collection frees it. That is
  # worth its time at once if this many times the heap's size has been made.
  @dwarfs_heap 64
  @tick_ms 1000
  # A tick's round of the small handles is put off by a millisecond for this many.
  @rows_a_ms 50

  # The counters. Bytes are counted twice: since the last sweep, and since a large heap's last major
  # collection. Young handles that are released come off the second count.
  @weight 1
  @sweeps 2
  @recent_bytes 3
  @bytes 4

  @spec start_link(Connection.t()) :: t()
  def start_link(connection) do
    [young, large, ranges] = for _ <- 1..3, do: :ets.new(__MODULE__, [:public])

    collector = %__MODULE__{
      young: young,
      large: large,
      small: :ets.new(__MODULE__, [:public, :ordered_set]),
      ranges: ranges,
      counters: :atomics.new(4, [])
    }

    {:ok, pid} =
      GenServer.start_link(__MODULE__, %{connection | collector: collector, timeout: :infinity})

    %{collector | pid: pid}
  end

  @spec track(t(), non_neg_integer(), Token.t()) :: true
  def track(collector, id, token),
    do: :ets.insert(collector.young, {id, Token.weak(token), 0, 0})

  @doc "As `track/3` and `weigh/3`, for handles whose sizes are known."
  @spec track_all(t(), [Tenport.Handles.Handle.t()]) :: true
  def track_all(collector, handles),
    do:
      :ets.insert(
        collector.young,
        for(x <- handles, do: {x.id, Token.weak(x.token), 0, x.weight})
      )

  @doc "Says how many bytes a tracked handle has turned out to name."
  @spec weigh(t(), non_neg_integer(), non_neg_integer()) :: boolean()
  def weigh(collector, id, bytes),
    do: bytes >= @large_bytes and :ets.update_element(collector.young, id, {4, bytes})

  @doc "Tracks a run of ids with one token, until `untrack_range/2`."
  @spec track_range(t(), non_neg_integer(), non_neg_integer(), Token.t()) :: true
  def track_range(collector, first, count, token),
    do: :ets.insert(collector.ranges, {first, Token.weak(token), count})

  @spec untrack_range(t(), non_neg_integer()) :: true
  def untrack_range(collector, first), do: :ets.delete(collector.ranges, first)

  @spec weight(non_neg_integer()) :: pos_integer()
  def weight(bytes), do: max(bytes, @least_bytes)

  @doc """
  Counts the results of a request that has been sent. May collect the caller and sweep. The weight
  that they are `replacing` does not bring that sooner, since `forget/3` is about to take it off.
  """
  @spec charge(t(), [non_neg_integer()], non_neg_integer(), non_neg_integer(), timeout()) :: :ok
  def charge(%{counters: counters} = collector, sizes, replacing, operands, timeout) do
    {bytes, tensors} = {:lists.sum(sizes), length(sizes) + operands}
    if bytes > @least_bytes, do: :atomics.add(counters, @recent_bytes, bytes)

    total = :atomics.add_get(counters, @weight, Enum.reduce(sizes, 0, &(weight(&1) + &2)))

    if total - replacing > @threshold and :atomics.exchange(counters, @weight, 0) > @threshold do
      full? = rem(:atomics.add_get(counters, @sweeps, 1), @full_every) == 0
      Heap.collect(collection(counters, Heap.words(tensors), full?), tensors)
      ask(collector, {:sweep, full?}, timeout)
    else
      Heap.collect(nil, tensors)
    end

    :ok
  end

  # Any collection may turn into a major one, which copies the whole heap. So a large heap is
  # collected only when that may free a like amount.
  defp collection(counters, words, full?) do
    Heap.allow_for_tokens(if words >= @small_heap_words, do: words)
    recent = :atomics.exchange(counters, @recent_bytes, 0)
    # A minor collection may yet free what is recent.
    bytes = :atomics.add_get(counters, @bytes, recent) - min(recent, @threshold)

    cond do
      words < @small_heap_words ->
        :major

      bytes > 8 * words * if(full?, do: 1, else: @dwarfs_heap) ->
        :atomics.put(counters, @bytes, 0)
        :major

      recent > min(8 * words, div(@threshold, 2)) ->
        :minor

      true ->
        nil
    end
  end

  @doc "Stops tracking handles that were freed by hand."
  @spec forget(t(), [non_neg_integer()], non_neg_integer()) :: :ok
  def forget(%{counters: counters} = collector, ids, weight) do
    Enum.each(ids, &:ets.delete(collector.young, &1))
    if :atomics.sub_get(counters, @weight, weight) < 0, do: :atomics.put(counters, @weight, 0)
    :ok
  end

  @doc "Collects every process, then sweeps."
  @spec collect(t()) :: :ok
  def collect(collector), do: ask(collector, :collect, :infinity)

  @doc "Answers a server that is out of memory."
  @spec relieve(t()) :: :ok
  def relieve(collector), do: GenServer.cast(collector.pid, :relieve)

  @doc "Sweeps, after some process was collected."
  @spec sweep(t()) :: :ok
  def sweep(collector), do: ask(collector, {:sweep, true}, :infinity)

  @doc "Whether any handle is tracked."
  @spec any?(t()) :: boolean()
  def any?(collector),
    do: Enum.any?([:young, :large, :small, :ranges], &(size(Map.fetch!(collector, &1)) > 0))

  defp ask(collector, request, timeout) do
    GenServer.call(collector.pid, request, timeout)
  catch
    # The sweep is late, or the connection has ended and all that it held is gone.
    :exit, _ -> :ok
  end

  @impl true
  def init(connection) do
    # OTP promises this behaviour for NIF resources. Atomics have it, but without the promise.
    {_, ref} = spawn_monitor(fn -> exit({:weak, Token.weak(Token.new())}) end)
    canary = Token.new()
    {:ok, _} = Idle.start_link({%{connection.collector | pid: self()}, connection.ids})

    receive do
      {:DOWN, ^ref, _, _, {:weak, dropped}} ->
        Process.send_after(self(), :tick, @tick_ms)
        Process.send_after(self(), {:round, -1}, @tick_ms)
        canary = {canary, Token.weak(canary)}
        {:ok, %{connection: connection, canary: canary, dropped: dropped, cursor: -1}}
    end
  end

  @impl true
  def handle_call({:sweep, full?}, _from, %{connection: connection} = state) do
    rows =
      size(connection.collector.small) |> div(@full_every) |> max(@few_rows) |> min(@slice_rows)

    cursor =
      probing(state, fn ->
        sweep_recent(connection, full?)
        sweep_small(connection, state.cursor, rows)
      end)

    {:reply, :ok, %{state | cursor: cursor || -1}}
  end

  def handle_call(:collect, _from, state), do: {:reply, collect_all(state), state}

  @impl true
  def handle_cast(:relieve, state) do
    collect_all(state)
    Error.attempt(fn -> Request.tell(state.connection, ["collected"], nil) end)
    {:noreply, state}
  end

  @impl true
  def handle_info(:tick, %{connection: connection} = state) do
    if state.dropped && Token.alive?(state.dropped),
      do: Logger.warning("Tenport cannot see garbage collection on this OTP; use free or scope")

    probing(state, fn -> sweep_recent(connection, true) end)
    Tenport.Telemetry.memory(connection)

    Process.send_after(
      self(),
      :tick,
      @tick_ms + div(size(connection.collector.large), @rows_a_ms)
    )

    {:noreply, %{state | dropped: nil}}
  end

  # Each slice is a message of its own, so a caller's sweep waits for one slice at the most.
  def handle_info({:round, cursor}, %{connection: connection} = state) do
    if next = probing(state, fn -> sweep_small(connection, cursor, @slice_rows) end) do
      send(self(), {:round, next})
    else
      pause = @tick_ms + div(size(connection.collector.small), @rows_a_ms)
      Process.send_after(self(), {:round, -1}, pause)
    end

    {:noreply, state}
  end

  # A compiled function's handle is dropped by one sweep, and found dead by the next.
  defp collect_all(%{connection: connection} = state) do
    # Other applications' caches, such as the Nx layer's, let go of the data that they hold.
    for {module, function} <- Application.get_env(:tenport, :on_collect, []),
        do: apply(module, function, [])

    Enum.each(Process.list(), &:erlang.garbage_collect/1)
    probing(state, fn -> Cache.prune(connection.functions) end)
    probing(state, fn -> sweep_recent(connection, true) end)

    Stream.iterate(-1, &probing(state, fn -> sweep_small(connection, &1, @slice_rows) end))
    |> Enum.find(&is_nil/1)

    :ok
  end

  defp probing(%{canary: {_, canary}}, fun) do
    if Token.alive?(canary) do
      fun.()
    else
      Logger.error("Tenport: a live token looks dead, so no handle is freed")
      nil
    end
  rescue
    # The port or the tables have gone with the connection, whose exit signal is on its way.
    _ in [ArgumentError, Error] -> nil
  after
    # Probing made this process a holder of every live token.
    :erlang.garbage_collect()
  end

  defp sweep_recent(%{collector: %{large: large} = collector} = connection, full?) do
    if full?, do: Cache.prune(connection.functions)
    elders = if full? or size(large) <= @few_rows, do: :ets.tab2list(large), else: []
    release(connection, sweep_young(collector) ++ Enum.map(dead(large, elders), &elem(&1, 0)))

    for {first, _, count} <- dead(collector.ranges, :ets.tab2list(collector.ranges)),
        do: Request.tell(connection, ["release_range", first, first + count], nil)
  end

  defp sweep_young(%{young: young, counters: counters} = collector) do
    dead = Enum.reject(:ets.tab2list(young), &survives?(collector, &1))
    freed = Enum.sum(for {_, _, _, bytes} <- dead, bytes >= @large_bytes, do: bytes)
    if :atomics.sub_get(counters, @bytes, freed) < 0, do: :atomics.put(counters, @bytes, 0)
    Enum.map(dead, &elem(&1, 0))
  end

  defp survives?(%{young: young} = collector, {id, weak, age, bytes}) do
    live? = Token.alive?(weak)
    elders = if bytes >= @large_bytes, do: collector.large, else: collector.small
    if live? and age >= @old_age, do: :ets.insert(elders, {id, weak})

    if live? and age < @old_age,
      do: :ets.update_element(young, id, {3, age + 1}),
      else: :ets.delete(young, id)

    live?
  end

  # Probes up to `count` rows after `cursor`. Gives the next cursor, or nil at the end.
  defp sweep_small(%{collector: %{small: table}} = connection, cursor, count) do
    ids = Stream.iterate(:ets.next(table, cursor), &:ets.next(table, &1))
    ids = ids |> Stream.take_while(&is_integer/1) |> Enum.take(count)
    rows = Enum.flat_map(ids, &:ets.lookup(table, &1))
    release(connection, Enum.map(dead(table, rows), &elem(&1, 0)))
    if length(ids) == count, do: List.last(ids)
  end

  # Taken only after probing: a range's token also dies when its owner has removed the row.
  defp dead(table, rows) do
    for row <- rows,
        not Token.alive?(elem(row, 1)),
        taken <- :ets.take(table, elem(row, 0)),
        do: taken
  end

  defp release(connection, ids) do
    for some <- Enum.chunk_every(ids, 100_000),
        do: Request.tell(connection, ["release", some], nil)
  end

  defp size(table), do: with(:undefined <- :ets.info(table, :size), do: 0)
end
