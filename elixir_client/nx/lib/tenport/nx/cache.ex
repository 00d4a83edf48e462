defmodule Tenport.Nx.Cache do
  @moduledoc false
  # The application: a bounded table of plans. When a plan goes, the server's functions follow it.

  use Application

  @capacity 256

  @impl true
  @spec start(Application.start_type(), term()) :: Supervisor.on_start()
  def start(_type, _arguments) do
    :ets.new(__MODULE__, [:named_table, :public, read_concurrency: true])
    Supervisor.start_link([], strategy: :one_for_one)
  end

  @spec fetch(term(), (-> value)) :: value when value: term()
  def fetch(key, make) do
    {used, value} = :ets.lookup_element(__MODULE__, key, 2, nil) || store(key, make.())
    :atomics.put(used, 1, System.monotonic_time())
    value
  end

  defp store(key, value) do
    if :ets.info(__MODULE__, :size) >= @capacity do
      oldest =
        __MODULE__
        |> :ets.select([{{:_, {:"$1", :_}}, [], [:"$1"]}])
        |> Enum.min_by(&:atomics.get(&1, 1))

      :ets.match_delete(__MODULE__, {:_, {oldest, :_}})
    end

    entry = {:atomics.new(1, []), value}
    :ets.insert(__MODULE__, {key, entry})
    entry
  end
end
