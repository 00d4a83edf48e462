defmodule Tenport.Server do
  @moduledoc """
  A supervised Python process. The application starts one, and you can add more:

      children = [{Tenport.Server, name: MyApp.Gpu1, device: "cuda:1"}]

  Pass `server: MyApp.Gpu1` where data is created. Python starts on first use, and again on the
  first use after it has died.

  Each option falls back to `config :tenport`:

    * `:device` - the default device. `TENPORT_DEVICE` overrides the config.
    * `:python` - an interpreter to use as it is. `TENPORT_PYTHON` overrides the config.
    * `:plugins` - Python modules, or paths of `.py` files, for `Tenport.call/3`.
    * `:extras` - for the provided environment: `:cuda12`, `:cuda13` or `:examples`.
    * `:packages` - for the provided environment: more pip requirements.
    * `:env` - more environment variables for Python, as pairs of strings.
    * `:memory_limit` - the most bytes that tensors and working memory may take.
    * `:busy_wait` - for how many microseconds one caller stays awake for a reply; 1000 by default.
  """

  use GenServer
  alias Tenport.{Connection, Error}

  @options [
    :name,
    :device,
    :python,
    :plugins,
    :extras,
    :packages,
    :env,
    :busy_wait,
    :memory_limit
  ]
  @variables %{device: "TENPORT_DEVICE", python: "TENPORT_PYTHON"}

  @spec child_spec(keyword()) :: Supervisor.child_spec()
  def child_spec(options),
    do: %{id: options[:name] || __MODULE__, start: {__MODULE__, :start_link, [options]}}

  @spec start_link(keyword()) :: GenServer.on_start()
  def start_link(options \\ []) do
    Error.options!(options, @options, "Tenport.Server")
    GenServer.start_link(__MODULE__, options, Keyword.take(options, [:name]))
  end

  @doc false
  @spec connection(GenServer.server() | nil) :: Connection.t()
  def connection(server) do
    pid = GenServer.whereis(server || __MODULE__) || exit(:noproc)

    with nil <- Connection.find({:server, pid}) do
      case GenServer.call(pid, :connect, :infinity) do
        {:ok, connection} -> connection
        {:error, error} -> raise error
      end
    end
  catch
    :exit, _ -> Error.raise!(:server_down, "#{inspect(server || __MODULE__)} is not running")
  end

  @doc false
  @spec setting(keyword(), atom()) :: term()
  def setting(options, key) do
    variable = @variables[key] && System.get_env(@variables[key])

    options[key] || if(variable not in [nil, ""], do: variable) ||
      Application.get_env(:tenport, key)
  end

  @impl true
  def init(options) do
    Process.flag(:trap_exit, true)
    {:ok, options}
  end

  @impl true
  def handle_call(:connect, _from, options) do
    case Connection.find({:server, self()}) do
      nil -> {:reply, Connection.start_link(options), options}
      connection -> {:reply, {:ok, connection}, options}
    end
  end

  @impl true
  def handle_info(_exit_of_a_connection, options), do: {:noreply, options}
end
