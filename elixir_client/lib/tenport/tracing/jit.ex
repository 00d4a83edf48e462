defmodule Tenport.Tracing.Jit do
  @moduledoc false
  # Traces a function once for each signature: its tensors' types, and all else that it is given.
  # The traces live in the connection's cache, and go when the closure is collected.

  require Logger
  alias Tenport.{Error, Tensor, Tree}
  alias Tenport.Calls.Op
  alias Tenport.Handles.{Handle, Results, Token}
  alias Tenport.Port.Request
  alias Tenport.Tracing.{Cache, Context, SingleFlight}
  alias Tenport.Tracing.Jit.{Arguments, Donation, ReadAhead, Trace}

  defstruct [:fun, :id, :token, :warned, :donate, :scalars, :place]

  @type t :: %__MODULE__{
          fun: function(),
          id: pos_integer(),
          token: Token.t(),
          warned: :atomics.atomics_ref(),
          donate: [non_neg_integer()],
          scalars: [non_neg_integer()],
          place: keyword()
        }

  @max_arity 16
  @traces_before_warning 8

  @spec wrap(function(), keyword()) :: function()
  def wrap(fun, opts), do: fun |> new(opts) |> closure(elem(Function.info(fun, :arity), 1))

  for arity <- 0..@max_arity, arguments = Macro.generate_arguments(arity, __MODULE__) do
    defp closure(jit, unquote(arity)),
      do: fn unquote_splicing(arguments) -> call(jit, unquote(arguments)) end
  end

  defp closure(_jit, arity),
    do: Error.invalid!("jit: the arity must be at most #{@max_arity}", arity)

  @doc "What is behind a function from `wrap/2`; for any other function, a new one."
  @spec of(function()) :: t()
  def of(fun) do
    case is_function(fun) and Function.info(fun, :env) do
      {:env, [%__MODULE__{} = jit]} -> jit
      _ -> new(fun, [])
    end
  end

  @spec new(function(), keyword()) :: t()
  def new(fun, opts) when is_function(fun) do
    Error.options!(opts, [:donate, :scalars, :device, :server], "jit")
    {:arity, arity} = Function.info(fun, :arity)
    [donate, scalars] = for key <- [:donate, :scalars], do: positions!(opts, key, arity)
    place = Keyword.take(opts, [:device, :server])

    # With no tensor among its arguments, a function runs where its captured tensors are.
    captured =
      for t <- Enum.take(Tree.tensors(fun), 1), do: [device: t.device, server: Tensor.server(t)]

    token = Token.new()
    place = Keyword.merge(List.first(captured, []), place)

    %__MODULE__{
      fun: fun,
      id: :erlang.unique_integer([:positive]),
      token: token,
      warned: :atomics.new(1, []),
      donate: donate,
      scalars: scalars,
      place: place
    }
  end

  def new(other, _opts), do: Error.invalid!("jit: expected a function", other)

  defp positions!(opts, key, arity) do
    positions = Keyword.get(opts, key, [])

    if is_list(positions) and Enum.all?(positions, &(&1 in 0..(arity - 1)//1)),
      do: positions,
      else: Error.invalid!("jit: #{key} must list positions among #{arity} arguments", positions)
  end

  @doc "Takes a function from `wrap/2`, or what is behind one."
  @spec precompile(function() | t(), list()) :: :ok
  def precompile(%__MODULE__{} = jit, arguments) do
    (is_list(arguments) and is_function(jit.fun, length(arguments))) or
      Error.invalid!("precompile: expected a list of the function's arguments", arguments)

    if Context.inside_trace?(),
      do: Error.raise!(:unsupported, "precompile does not work inside jit; call it beforehand")

    {%{handle: handle}, _} = prepared = prepare(jit, arguments)
    Request.call(handle.connection, ["precompile", handle.id], {jit, prepared})
    :ok
  end

  def precompile(jitted, arguments) do
    case is_function(jitted) and Function.info(jitted, :env) do
      {:env, [%__MODULE__{} = jit]} -> precompile(jit, arguments)
      _ -> Error.invalid!("precompile: expected a function that Tenport.jit has made", jitted)
    end
  end

  defp call(jit, arguments) do
    if Context.inside_trace?(), do: apply(jit.fun, arguments), else: run(jit, arguments)
  end

  @spec run(t(), list()) :: term()
  def run(jit, arguments) do
    {trace, arguments} = prepare(jit, arguments)
    %{handle: %{id: id, connection: connection}, types: types} = trace
    count = length(types)

    Results.reserve(connection, count, length(arguments.wire), fn first, make ->
      {call, hold} = {[first, count, id, arguments.wire], {trace, arguments.handles, jit}}

      case Arguments.handles_at(arguments, jit.donate) do
        [] ->
          send_run(trace, call, arguments, hold, fn ->
            Trace.result(trace, make.(types, []), arguments)
          end)

        donated ->
          {tensors, scalars} = Donation.run(trace, call, donated, hold, &make.(types, &1))
          Trace.result(trace, ReadAhead.attach(tensors, trace.read, scalars), arguments)
      end
    end)
  end

  # A call waits if it may fail: on its values, or because none like it has been seen to work.
  defp send_run(%{handle: %{connection: connection}} = trace, call, arguments, hold, finish) do
    ranges = :erlang.phash2(arguments.ranges) + 1

    if :atomics.get(trace.passed, 1) == ranges and Op.safe?(trace.checked, arguments.wire) do
      Request.cast(connection, ["run" | call], hold)
      finish.()
    else
      result = Request.overlap(connection, ["run" | call], hold, finish)
      :atomics.put(trace.passed, 1, ranges)
      result
    end
  end

  @doc "The trace for these arguments, and the arguments taken apart."
  @spec prepare(t(), list()) :: {Trace.t(), Arguments.t()}
  def prepare(jit, arguments) do
    arguments = Arguments.new(arguments, jit.scalars)

    {connection, device} =
      case Arguments.first_tensor(arguments) do
        nil -> default_place(jit, arguments)
        tensor -> {Handle.connection!(arguments.handles, "jit"), tensor.device}
      end

    key = {jit.id, device, arguments.template, arguments.kinds}

    case Cache.get(connection.functions, key) do
      %{reusable?: true} = trace -> {trace, arguments}
      nil -> {first_trace(jit, {connection, device}, key, arguments), arguments}
      _ -> {trace(jit, {connection, device}, key, arguments), arguments}
    end
  end

  defp first_trace(jit, {connection, _device} = place, key, arguments) do
    find = fn -> with %{reusable?: false} <- Cache.get(connection.functions, key), do: nil end
    SingleFlight.fetch({connection.pid, key}, find, fn -> trace(jit, place, key, arguments) end)
  end

  defp default_place(jit, arguments) do
    case Enum.find(Arguments.fixed(arguments), &is_struct(&1, Tenport.Buffer)) do
      nil -> Context.place(jit.place)
      buffer -> {Handle.connection!([buffer.handle], "jit"), buffer.device}
    end
  end

  defp trace(jit, {connection, _device} = place, key, arguments) do
    trace = Trace.new(jit, place, arguments)
    types = for {%Tensor{} = x, _} <- Arguments.operands(arguments), do: {x.shape, x.dtype}
    group = {Trace.family(jit, arguments), :erlang.phash2(types)}
    owners = Enum.map(Enum.uniq([jit.token | arguments.tokens]), &Token.weak/1)
    if trace.reusable?, do: count_trace(jit, connection, group, arguments)

    if Trace.holds_arguments?(trace, arguments),
      do: trace,
      else: Cache.put(connection.functions, key, group, owners, trace)
  end

  defp count_trace(jit, connection, group, arguments) do
    positions = Arguments.with_numbers(arguments)

    if positions != [] and Cache.count(connection.functions, group) >= @traces_before_warning - 1 and
         :atomics.exchange(jit.warned, 1, 1) == 0 do
      Logger.warning(
        "Tenport.jit: #{inspect(jit.fun)} has been traced #{@traces_before_warning} times, for " <>
          "new numbers among its arguments at #{Error.brief(positions)}. Where it only passes " <>
          "an argument's numbers to tensor ops, list its position, as in " <>
          "scalars: #{Error.brief(Enum.sort(jit.scalars ++ positions))}, and it is traced once."
      )
    end
  end
end
