defmodule Tenport.Tracing.Jit.Trace do
  @moduledoc false
  # One run of a function on placeholders, and the function on the server that came of it.

  alias Tenport.{Error, Tensor, Tree}
  alias Tenport.Handles.{Handle, Results}
  alias Tenport.Port.Request
  alias Tenport.Tracing.{Context, Jit}
  alias Tenport.Tracing.Jit.{Arguments, Key}

  # `passed` is a hash of the scalars' ranges in the last call that was seen to work. `pace` is
  # `Donation`'s, and `read` is `ReadAhead`'s. A trace that is not `reusable?` has used a buffer's
  # contents outside the graph.
  defstruct ~w(handle types checked template sources passed pace read reusable? used)a

  @type t :: %__MODULE__{
          handle: Handle.t(),
          types: [Results.type()],
          checked: Tenport.Calls.Op.checked(),
          template: term(),
          sources: [:result | {:argument, non_neg_integer()} | {:fixed, term()}] | nil,
          passed: :atomics.atomics_ref(),
          pace: :atomics.atomics_ref(),
          read: :atomics.atomics_ref(),
          reusable?: boolean(),
          used: term()
        }

  @doc "Traces the function. Of the tensors among `arguments`, it reads only the types."
  @spec new(Jit.t(), Context.place(), Arguments.t()) :: t()
  def new(jit, {connection, _device} = place, arguments) do
    operands = Arguments.operands(arguments)
    inputs = placeholders(Enum.map(operands, &elem(&1, 0)), place)

    {result, reusable?} =
      Context.trace(place, fn -> apply(jit.fun, Arguments.fill(arguments, inputs)) end)

    {outputs, _} = Tree.split(result, false)
    handles = Enum.map(inputs ++ outputs, & &1.handle)

    if handles != [] and Handle.connection!(handles, "jit").pid != connection.pid,
      do: Error.raise!(:device_mismatch, "jit: the results are on another server")

    ids = for side <- [inputs, outputs], do: Enum.map(side, & &1.handle.id)
    donated = for {{_, at}, index} <- Enum.with_index(operands), at in jit.donate, do: index
    common = ids ++ [donated]

    {name, rest} =
      if reusable? and Arguments.fixed(arguments) == [],
        do: {"compile", [false]},
        else:
          {"compile_variant", [family(jit, arguments), Arguments.numbers(arguments), reusable?]}

    {[handle], [described, checked]} =
      Handle.make(
        connection,
        1,
        &{[0], Request.call(connection, [name, &1 | common ++ rest], handles)}
      )

    {template, sources} = outline(result, arguments)

    %__MODULE__{
      handle: handle,
      types: Results.types(described),
      checked: checked,
      template: template,
      sources: sources,
      passed: :atomics.new(1, []),
      pace: :atomics.new(1, []),
      read: :atomics.new(1, []),
      reusable?: reusable?
    }
  end

  @doc "The same for the traces of one function whose arguments differ only in numbers and types."
  @spec family(Jit.t(), Arguments.t()) :: non_neg_integer()
  def family(jit, arguments) do
    # Which buffer it is does not matter, since a function reads it anew on each call.
    fixed = Enum.reject(Arguments.fixed(arguments), &is_struct(&1, Tenport.Buffer))
    jit.id * 2 ** 16 + :erlang.phash2({arguments.template, Key.without_numbers(fixed)}, 2 ** 16)
  end

  defp placeholders(operands, {connection, device}) do
    if other = Enum.find(operands, &(is_map(&1) and &1.device != device)),
      do:
        Error.raise!(:device_mismatch, "jit: the arguments are on #{device} and #{other.device}")

    kinds = Enum.map(operands, &kind/1)
    ask = &Results.types(Request.call(connection, ["placeholders", &1, kinds, device]))

    connection
    |> Results.make(length(kinds), ask)
    |> Enum.zip_with(kinds, &%{&1 | number?: is_binary(&2)})
  end

  defp kind(%Tensor{number?: true, dtype: dtype}), do: if(dtype == :s32, do: "int", else: "float")
  defp kind(%Tensor{shape: shape, dtype: dtype}), do: [shape, dtype]
  defp kind({:scalar, number}), do: if(is_integer(number), do: "int", else: "float")

  # A result that hands back a buffer or a closure from the arguments must not keep it alive, so it
  # takes that from each call's own arguments.
  defp outline(result, %{tokens: []}), do: {elem(Tree.split(result, false), 1), nil}

  defp outline(result, arguments) do
    {leaves, template} = Tree.split(result, :results)
    given = Arguments.fixed(arguments)

    sources =
      Enum.map(leaves, fn
        {:fixed, term} = own ->
          at = not is_number(term) && Enum.find_index(given, &(&1 === term))
          if at, do: {:argument, at}, else: own

        _tensor ->
          :result
      end)

    {template, sources}
  end

  @doc "Whether the trace, or its key, would keep alive something that is in the arguments."
  @spec holds_arguments?(t(), Arguments.t()) :: boolean()
  def holds_arguments?(trace, arguments) do
    {_, in_keys} = Key.of(arguments.template)
    {_, in_result} = Key.of({trace.template, trace.sources})
    in_keys != [] or not MapSet.disjoint?(MapSet.new(in_result), MapSet.new(arguments.tokens))
  end

  @doc "The function's result, from the tensors of one call."
  @spec result(t(), [Tensor.t()], Arguments.t()) :: term()
  def result(%{sources: nil} = trace, tensors, _arguments), do: Tree.fill(trace.template, tensors)

  def result(trace, tensors, arguments) do
    given = List.to_tuple(Arguments.fixed(arguments))

    {leaves, []} =
      Enum.map_reduce(trace.sources, tensors, fn
        :result, [tensor | rest] -> {tensor, rest}
        {:argument, at}, rest -> {elem(given, at), rest}
        {:fixed, term}, rest -> {term, rest}
      end)

    Tree.fill(trace.template, leaves)
  end
end
