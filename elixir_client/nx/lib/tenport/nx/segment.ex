defmodule Tenport.Nx.Segment do
  @moduledoc false
  # Instructions that never call back, as one compiled Tenport function.

  alias Tenport.Tensor
  alias Tenport.Tracing.{Context, Control, Jit}
  alias Tenport.Nx.{Cache, Instruction, Report, Value}
  alias Tenport.Nx.Lower.Instructions

  # `inputs` has two lists: the ids of the values that are kept, and of those that are donated.
  # `types` is packed, since only `precompile/2` needs it.
  defstruct [:jit, :inputs, :outputs, :types]

  @large_bytes 16 * 1024

  @type t :: %__MODULE__{
          jit: Jit.t(),
          inputs: [[Instruction.id()]],
          outputs: [Instruction.id()],
          types: binary()
        }

  @spec new([Instruction.t()], [Nx.Tensor.t()], [Nx.Tensor.t()], [Instruction.id()]) :: t()
  def new(instructions, kept, donated, outputs) do
    # As a binary, which a call shares with the cache and does not copy. Only a trace opens it.
    # Constants stay out of it, so that all the shapes of a function share their bytes.
    {rest, constants} = lift(instructions, [])
    packed = :erlang.term_to_binary({rest, kept ++ donated, outputs})

    %__MODULE__{
      jit: Jit.new(&trace(constants, packed, &1 ++ &2), donate: [1]),
      inputs: Enum.map([kept, donated], &Instruction.ids/1),
      outputs: outputs,
      types: :erlang.term_to_binary([kept, donated])
    }
  end

  defp lift(instructions, constants) do
    Enum.flat_map_reduce(instructions, constants, fn
      %{op: :tensor, args: [tensor]} = constant, constants ->
        if Nx.byte_size(tensor) >= @large_bytes,
          do: {[], [constant | constants]},
          else: {[constant], constants}

      instruction, constants ->
        {regions, constants} = Enum.map_reduce(instruction.regions, constants, &lift_from/2)
        {[%{instruction | regions: regions}], constants}
    end)
  end

  defp lift_from(region, constants) do
    {rest, constants} = lift(region.instructions, constants)
    {%{region | instructions: rest}, constants}
  end

  defp trace(constants, packed, values) do
    {instructions, inputs, outputs} = :erlang.binary_to_term(packed)
    uploaded = for %{args: [tensor]} <- constants, do: upload(tensor)
    env = Instructions.put(%{}, Instruction.defined(constants) ++ inputs, uploaded ++ values)
    fetch(Instructions.run(instructions, env, []), outputs)
  end

  # One copy serves every shape, unless a `Tenport.scope/1` has freed it.
  defp upload(tensor) do
    {connection, device} = Context.place([])
    live? = &match?({:ok, _}, Tenport.shape(Value.first(&1)))
    value = Cache.fetch({tensor, connection.pid, device}, live?, fn -> Value.of(tensor, []) end)
    Value.map(value, &Tensor.detach/1)
  end

  @spec run(t(), Instructions.env(), keyword()) :: Instructions.env()
  def run(segment, env, place) do
    {jit, arguments} = {%{segment.jit | place: place}, Enum.map(segment.inputs, &fetch(env, &1))}
    Report.note(jit, arguments)
    Map.merge(env, :maps.from_list(:lists.zip(segment.outputs, Jit.run(jit, arguments))))
  end

  defp fetch(env, ids), do: Enum.map(ids, &Map.fetch!(env, &1))

  @spec precompile(t(), keyword()) :: :ok
  def precompile(segment, place) do
    arguments =
      for operands <- :erlang.binary_to_term(segment.types) do
        types = for x <- operands, do: [Tuple.to_list(x.shape), Value.dtype(x.type)]
        parts = Control.placeholders(types, Context.place(place))
        Enum.zip_with(operands, parts, &if(Nx.Type.complex?(&1.type), do: {&2, &2}, else: &2))
      end

    Jit.precompile(%{segment.jit | place: place}, arguments)
  end
end
