defmodule Tenport.Port.Spinner do
  @moduledoc false
  # A scheduler that has gone to sleep takes longer to wake than many kernels take to run. So one
  # caller at a time keeps its own awake for a moment, as long as replies tend to come by then.
  # They do not if the work is long, or if the caller is spinning on the core that Python needs.
  #
  # All times are in microseconds.

  alias Tenport.Server

  defstruct [:limit, :state]

  @type t :: %__MODULE__{limit: non_neg_integer(), state: :atomics.atomics_ref()}
  @typedoc "When a caller began to spin."
  @type turn :: integer()

  # The slots of the state: when the next turn may begin, what spinning has lost of late, and
  # how many calls are still to sleep.
  @free_at 1
  @debt 2
  @resting 3
  # What a reply that finds the caller awake saves.
  @saving 50
  # Past a debt of this many whole turns, a turn in vain is followed by a rest. One stall is not.
  @turns_of_debt 3
  # A rest spreads the turn's cost over so many calls that each loses this much, up to the longest.
  @loss 4
  @longest_rest 4096
  # In reductions.
  @time_slice 4000

  @spec new(non_neg_integer()) :: t()
  def new(limit) do
    state = :atomics.new(3, [])
    :atomics.put(state, @free_at, now())
    %__MODULE__{limit: limit, state: state}
  end

  @doc "The setting. Both sides spin at once, so by default neither does with under two cores."
  @spec limit(keyword()) :: non_neg_integer()
  def limit(options) do
    cores = Enum.map([:cpu_quota, :logical_processors_available], &:erlang.system_info/1)
    Server.setting(options, :busy_wait) || if(1 in cores, do: 0, else: 1000)
  end

  @doc "A turn, or nil if the caller is to sleep."
  @spec start(t(), integer() | nil) :: turn() | nil
  def start(spinner, now \\ nil)
  def start(%{limit: 0}, _now), do: nil

  def start(%{limit: limit, state: state}, now) do
    {now, free_at} = {now || now(), :atomics.get(state, @free_at)}

    if :atomics.sub_get(state, @resting, 1) < 0 and free_at <= now and
         :atomics.compare_exchange(state, @free_at, free_at, now + limit) == :ok,
       do: now
  end

  @doc "Lets any process that has work run. Gives the turn, or nil once it is over."
  @spec spin(t(), turn()) :: turn() | nil
  def spin(spinner, turn) do
    # A busy scheduler looks at its ports only every so many reductions, which a yield hardly uses.
    :erlang.bump_reductions(@time_slice)
    now = now()
    if now - turn < spinner.limit, do: turn, else: stop(spinner, turn, now)
  end

  @spec stop(t(), turn(), integer()) :: nil
  def stop(%{limit: limit, state: state}, turn, now \\ now()) do
    {spent, most} = {now - turn, @turns_of_debt * limit}
    debt = :atomics.get(state, @debt) + if(spent < limit, do: -@saving, else: min(spent, most))
    if debt > most, do: :atomics.put(state, @resting, min(div(spent, @loss), @longest_rest))
    :atomics.put(state, @debt, debt |> max(0) |> min(most))
    :atomics.put(state, @free_at, now)
    nil
  end

  defp now, do: System.monotonic_time(:microsecond)
end
