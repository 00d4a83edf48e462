defmodule Tenport.Pool do
  @moduledoc """
  One server for each device, joined with the pools of the same name on other nodes.

      children = [{Tenport.Pool, name: MyApp.Gpus, devices: ["cuda", "cuda:1"]}]

      Tenport.Pool.run(MyApp.Gpus, fn server ->
        Tensor.new([1, 2], server: server) |> Tensor.sum() |> Tensor.item()
      end)

  A node that starts no pool, and has no Python, can still use the members on other nodes.
  """

  use Supervisor
  alias Tenport.{Error, Server}

  @doc "Takes `:name` and `:devices`. Any other option goes to each `Tenport.Server`."
  @spec start_link(keyword()) :: Supervisor.on_start()
  def start_link(options) do
    unless options[:name] && match?([_ | _], options[:devices]),
      do: Error.invalid!("Tenport.Pool: needs a name and a list of devices", options)

    Supervisor.start_link(__MODULE__, options)
  end

  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(options), do: %{super(options) | id: {__MODULE__, options[:name]}}

  @impl true
  def init(options) do
    shared = [pool: options[:name]] ++ Keyword.drop(options, [:name, :devices])

    options[:devices]
    |> Enum.with_index(&Supervisor.child_spec({Server, [{:device, &1} | shared]}, id: &2))
    |> Supervisor.init(strategy: :one_for_one)
  end

  @doc "The pool's servers, on every connected node."
  @spec members(term()) :: [pid()]
  def members(name), do: Enum.sort(:pg.get_members(__MODULE__, {:members, name}))

  @doc """
  Calls `fun` with the member that the fewest callers of `run/2`, on any node, are using.

  Of those that tie, one on this node is preferred. A caller that dies stops counting.
  """
  @spec run(term(), (pid() -> result)) :: result when result: term()
  def run(name, fun) do
    load = &{length(:pg.get_members(__MODULE__, {:users, &1})), node(&1) != node()}

    server =
      name |> members() |> Enum.shuffle() |> Enum.min_by(load, fn -> nil end) ||
        Error.raise!(:server_down, "the pool #{inspect(name)} has no members")

    :ok = :pg.join(__MODULE__, {:users, server}, self())

    try do
      fun.(server)
    after
      :pg.leave(__MODULE__, {:users, server}, self())
    end
  end
end
