defmodule Tenport.Connection do
  @moduledoc false
  # One life of a Python process. This process owns the port and only routes what comes out of it.
  # Callers write to the port themselves, so a full pipe never blocks the replies.

  use GenServer
  require Logger
  alias Tenport.{Collector, Error, Python, Server, Wire}

  defstruct [
    :server,
    :pid,
    :port,
    :incarnation,
    :device,
    :ids,
    :busy_wait,
    :spinner,
    :signatures,
    :functions,
    :collector
  ]

  @type t :: %__MODULE__{
          server: pid(),
          pid: pid(),
          port: port(),
          incarnation: pos_integer(),
          device: String.t() | nil,
          ids: :atomics.atomics_ref(),
          busy_wait: non_neg_integer(),
          spinner: :atomics.atomics_ref(),
          signatures: :ets.tid(),
          functions: :ets.tid(),
          collector: Collector.t() | nil
        }

  @spec start_link(keyword()) :: {:ok, t()} | {:error, Error.t()}
  def start_link(options) do
    case GenServer.start_link(__MODULE__, {self(), options}) do
      {:ok, pid} ->
        {:ok, GenServer.call(pid, :describe, :infinity)}

      {:error, {:shutdown, %Error{} = error}} ->
        {:error, error}

      {:error, reason} ->
        {:error, %Error{code: :server_down, message: "could not start: #{inspect(reason)}"}}
    end
  end

  @spec find({:server, pid()} | {:incarnation, integer()}) :: t() | nil
  def find(key) do
    case Registry.lookup(Tenport.Registry, key) do
      [{_, connection}] -> unless ended?(connection), do: connection
      [] -> nil
    end
  end

  @doc "Cheaper than asking the process, and its table goes before anyone is told of its death."
  @spec ended?(t()) :: boolean()
  def ended?(connection), do: :ets.info(connection.signatures, :type) == :undefined

  @impl true
  def init({server, options}) do
    command = Python.command(options)
    Process.flag(:trap_exit, true)
    port = open(command)
    send(port, {self(), {:command, Wire.encode(<<>>, ["hello", Wire.version(), true])}})
    handshake(port, command)

    connection = %__MODULE__{
      server: server,
      pid: self(),
      port: port,
      incarnation: :rand.uniform(2 ** 48),
      device: options[:device],
      ids: :atomics.new(1, []),
      busy_wait: Server.setting(options, :busy_wait) || 1000,
      spinner: :atomics.new(1, []),
      signatures: :ets.new(:signatures, [:public, read_concurrency: true]),
      functions: :ets.new(:functions, [:public, read_concurrency: true])
    }

    connection = %{connection | collector: Collector.start_link(connection)}
    {:ok, _} = Registry.register(Tenport.Registry, {:server, server}, connection)

    {:ok, _} =
      Registry.register(Tenport.Registry, {:incarnation, connection.incarnation}, connection)

    {:ok, connection}
  rescue
    error in Error -> {:stop, {:shutdown, error}}
  end

  defp open(%{python: python, arguments: arguments, env: env}) do
    env = for {key, value} <- env, do: {to_charlist(key), to_charlist(value)}
    options = [:binary, :nouse_stdio, :exit_status, packet: 4, args: arguments, env: env]
    Port.open({:spawn_executable, python}, options)
  end

  defp handshake(port, command) do
    receive do
      {^port, {:data, frame}} ->
        case Wire.decode(frame) do
          [_, "ok", _info] -> :ok
          [_, "error", code, message] -> raise Error.from_wire(code, message)
          event -> with :ok <- log(event), do: handshake(port, command)
        end

      {^port, {:exit_status, _}} ->
        Error.raise!(:server_down, Python.diagnose(command))

      {:EXIT, _port_or_server, _reason} ->
        Error.raise!(:server_down, Python.diagnose(command))
    end
  end

  @doc "The device for data that names none."
  @spec default_device(t()) :: String.t()
  def default_device(connection), do: connection.device || Server.setting([], :device) || "cpu"

  @impl true
  def handle_call(:describe, _from, connection), do: {:reply, connection, connection}

  @impl true
  def handle_info({port, {:data, frame}}, %{port: port} = connection) do
    case Wire.tag(frame) do
      nil ->
        event(Wire.decode(frame), connection)

      tag ->
        to = :erlang.binary_to_term(tag)
        send(to, {to, frame})
        {:noreply, connection}
    end
  end

  def handle_info({port, {:exit_status, status}}, %{port: port} = connection),
    do: stop("exited with status #{status}", connection)

  def handle_info({:EXIT, _port_or_collector, reason}, connection),
    do: stop("was lost (#{inspect(reason)})", connection)

  defp stop(what, connection) do
    Logger.warning("Tenport: the Python process #{what}. The next call starts a new one.")
    {:stop, {:shutdown, what}, connection}
  end

  defp event([nil, "fatal", reason], connection),
    do: stop("stopped, because #{reason}", connection)

  defp event(event, connection) do
    if event == [nil, "pressure"], do: Collector.relieve(connection.collector), else: log(event)
    {:noreply, connection}
  end

  defp log([nil, "log", level, logger, text]) do
    levels = [error: 40, warning: 30, info: 20]
    level = Enum.find_value(levels, :debug, fn {name, least} -> level >= least && name end)
    Logger.log(level, text, python_logger: logger)
  end

  defp log([nil, "error", _code, message]), do: Logger.error("Tenport: #{message}")
end
