defmodule Tenport.Nx.Stages do
  @moduledoc false
  # A program, cut where it calls back. Hooks and runtime calls run in the calling process, as do
  # the loops and branches around them, so a callback is ordinary code, which may itself use Nx.
  # Everything between is a segment, and most programs are just one.
  #
  # A value that a stage made is donated to the last segment that reads it. That is how a loop with
  # a hook in it updates its state in place.

  alias Nx.Defn.Composite
  alias Tenport.{Error, Tensor}
  alias Tenport.Nx.{Backend, Instruction, Placement, Program, Segment, Value}
  alias Tenport.Nx.Lower.Instructions

  # The regions of an instruction among the `steps` are stages too. `owned` says whether each output
  # is a handle that nothing else has.
  defstruct [:params, :steps, :outputs, :owned]

  @type t :: %__MODULE__{
          params: [Instruction.id()],
          steps: [Segment.t() | map()],
          outputs: [Nx.Tensor.t()],
          owned: [boolean()]
        }
  @type context :: %{place: keyword(), committed?: boolean(), hooks: map()}

  @doc "`given` has the parameters that may be donated."
  @spec new(Program.t(), [Nx.Tensor.t()]) :: t()
  def new(%Program{params: params, instructions: instructions, outputs: outputs}, given \\ []) do
    mine = id_set(given ++ Instruction.defined(instructions))
    {steps, _} = List.foldr(cut(instructions), {[], id_set(outputs)}, &prepend(&1, &2, mine))

    {owned, _} =
      Enum.map_reduce(outputs, mine, fn
        %{data: {:ref, id}}, mine -> {id in mine, MapSet.delete(mine, id)}
        _number, mine -> {false, mine}
      end)

    %__MODULE__{params: Instruction.ids(params), steps: steps, outputs: outputs, owned: owned}
  end

  defp id_set(operands), do: MapSet.new(Instruction.ids(operands))
  defp reads(instruction), do: Instruction.ids(Instruction.free([instruction]))

  # Each pure instruction joins the first segment that comes after all the callbacks that it needs.
  defp cut(instructions) do
    {levelled, _} =
      Enum.map_reduce(instructions, {%{}, 0}, fn instruction, {levels, callbacks} ->
        pure? = not Instruction.calls_back?(instruction)
        needs = Enum.map(reads(instruction), &Map.get(levels, &1, 0))
        level = if pure?, do: Enum.max([0 | needs]), else: callbacks + 1
        levels = Enum.into(Instruction.ids(instruction.outs), levels, &{&1, level})
        {{{level, pure?}, instruction}, {levels, max(level, callbacks)}}
      end)

    groups = Enum.group_by(levelled, &elem(&1, 0), &elem(&1, 1))

    for {{_, pure?}, group} <- List.keysort(Map.to_list(groups), 0),
        do: if(pure?, do: group, else: hd(group))
  end

  # Going backward, `later` has the ids that are still to be read.
  defp prepend(pure, {steps, later}, mine) when is_list(pure) do
    inputs = Instruction.free(pure)

    {donated, kept} =
      Enum.split_with(inputs, fn %{data: {:ref, id}} -> id in mine and id not in later end)

    case Enum.filter(Instruction.ids(Instruction.defined(pure)), &(&1 in later)) do
      [] ->
        {steps, later}

      made ->
        {[Segment.new(pure, kept, donated, made) | steps], MapSet.union(later, id_set(inputs))}
    end
  end

  defp prepend(instruction, {steps, later}, _mine),
    do: {[staged(instruction) | steps], Enum.into(reads(instruction), later)}

  defp staged(%{op: :while, regions: [test, body]} = loop) do
    changes = Enum.zip_with(body.params, body.outputs, &(&1.data != &2.data))
    given = for {param, true} <- Enum.zip(body.params, changes), do: param
    %{loop | regions: [new(test), new(body, given)], attrs: %{changes: changes}}
  end

  defp staged(instruction), do: %{instruction | regions: Enum.map(instruction.regions, &new/1)}

  @spec precompile(t(), keyword()) :: :ok
  def precompile(stages, place) do
    Enum.each(stages.steps, fn
      %Segment{} = segment -> Segment.precompile(segment, place)
      %{regions: regions} -> Enum.each(regions, &precompile(&1, place))
    end)
  end

  @doc "The container that the outputs make."
  @spec run(t(), Instructions.env(), Nx.Container.t(), context()) :: Nx.Container.t()
  def run(stages, env, outline, context), do: fill(outline, owned(stages, env, context), context)

  defp owned(stages, env, context),
    do: Enum.zip_with(call(stages, [], env, context), stages.owned, &own(&1, &2, context))

  # An output may be a number, or share its handle with an input.
  defp call(stages, values, env, context) do
    env = Enum.into(Enum.zip(stages.params, values), env)
    Instructions.bind(stages.outputs, Enum.reduce(stages.steps, env, &step(&1, &2, context)))
  end

  defp step(%Segment{} = segment, env, context), do: Segment.run(segment, env, context.place)

  defp step(instruction, env, context) do
    values = values(instruction, Instructions.bind(instruction.args, env), env, context)
    Instructions.put(env, instruction.outs, values)
  end

  defp values(%{op: :cond, regions: [yes, no]}, [test], env, context),
    do: owned(if(true?(test), do: yes, else: no), env, context)

  defp values(%{op: :while, attrs: %{changes: changes}} = loop, initial, env, context) do
    last = repeat(loop, Enum.zip_with(initial, changes, &own(&1, not &2, context)), env, context)
    Enum.zip_with(last, changes, &if(&2, do: &1, else: detach(&1)))
  end

  defp values(%{op: :hook, attrs: %{spec: spec, outline: outline}}, operands, _env, context) do
    callback =
      case spec do
        {:named, name, default} -> context.hooks[name] || default
        {:fn, fun} -> fun
      end

    callback.(fill(outline, Enum.map(operands, &own(&1, false, context)), context))
    []
  end

  defp values(%{op: :runtime_call, attrs: call}, operands, _env, context) do
    input = fill(call.outline, Enum.map(operands, &own(&1, false, context)), context)
    result = call.fun.(input, call.opts)

    unless Nx.compatible?(call.out, result),
      do: Error.invalid!("runtime_call: the result must be like #{inspect(call.out)}", result)

    for tensor <- Composite.flatten_list([result]), do: detach(argument(tensor, context.place))
  end

  defp repeat(%{regions: [test, body]} = loop, state, env, context) do
    if true?(hd(call(test, state, env, context))) do
      columns = [call(body, state, env, context), body.owned, loop.attrs.changes]
      next = fn [x, owned?, changes?] -> own(x, owned? or not changes?, context) end
      repeat(loop, Enum.zip_with(columns, next), env, context)
    else
      state
    end
  end

  defp true?(%{data: %Backend{value: %Tensor{} = tensor}}), do: Tensor.item(tensor) != 0
  defp true?(%{data: %Backend{value: number}}), do: number != 0

  # A value with handles of its own. A second handle shares the data, until one of them is donated.
  defp own(%{data: %Backend{value: value}, type: type}, owned?, context) do
    cond do
      Value.first(value) == nil -> Value.solid(value, type, context.place)
      owned? -> value
      true -> detach(value)
    end
  end

  defp detach(value), do: Value.map(value, &Tensor.detach/1)

  @doc "A tensor from a caller, at `place`."
  @spec argument(Nx.t(), keyword()) :: Value.t()
  def argument(%Nx.Tensor{data: %Backend{value: value}}, place), do: Value.move(value, place)

  def argument(%Nx.Tensor{data: %Nx.Defn.Expr{}} = tensor, _place),
    do:
      raise(
        ArgumentError,
        "cannot pass a tensor expression as argument to defn, got: #{inspect(tensor)}"
      )

  def argument(other, place),
    do: other |> Nx.to_tensor() |> Nx.devectorize() |> Value.tensor(place)

  defp fill(outline, values, context) do
    {container, []} =
      Composite.traverse(outline, values, fn like, [value | rest] ->
        {Placement.commit(Value.wrap(value, Value.kept(like)), context.committed?), rest}
      end)

    container
  end
end
