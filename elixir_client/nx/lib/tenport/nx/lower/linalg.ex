defmodule Tenport.Nx.Lower.Linalg do
  @moduledoc false
  # Nx's transforms and factorisations, in the forms that the server's routines take.

  alias Tenport.Tensor
  alias Tenport.Nx.{Ops, Value}

  @spec fft(Nx.Tensor.t(), Nx.Tensor.t(), boolean(), keyword(), keyword()) :: Value.t()
  def fft(out, x, inverse?, opts, place) do
    {axis, axes} = {opts[:axis], Nx.axes(x)}
    order = List.delete(axes, axis) ++ [axis]

    edges =
      for a <- order, do: {0, if(a == axis, do: opts[:length] - elem(x.shape, a), else: 0), 0}

    lines =
      Value.map(
        Value.tensor(x, out.type, place),
        &(&1 |> Tensor.transpose(axes: order) |> Tensor.pad(0, edges))
      )

    spectrum = Ops.fft(Value.pack(lines), inverse: inverse?)
    cleaned = Tensor.select(Tensor.less_equal(Tensor.abs(spectrum), opts[:eps]), 0, spectrum)
    back = for a <- axes, do: Enum.find_index(order, &(&1 == a))
    Value.map(Value.unpack(cleaned), &Tensor.transpose(&1, axes: back))
  end

  @spec triangular_solve(Nx.Tensor.t(), Nx.Tensor.t(), Nx.Tensor.t(), keyword(), keyword()) ::
          Value.t()
  def triangular_solve(out, a, b, opts, place) do
    {matrix, sides} = system(out, a, b, place)
    # x a = b is the same as a' x' = b'.
    flip? = opts[:transform_a] == :transpose == opts[:left_side]
    by_rows? = not opts[:left_side] and Nx.rank(a) == Nx.rank(b)

    matrix =
      with {re, im} <- matrix,
           do: {re, if(opts[:transform_a] == :conjugate, do: Tensor.negate(im), else: im)}

    operands = [flip(matrix, flip?), flip(sides, by_rows?)]
    [x] = call(:triangular_solve, operands, [out], lower: opts[:lower] != flip?)
    flip(x, by_rows?)
  end

  @spec solve(Nx.Tensor.t(), Nx.Tensor.t(), Nx.Tensor.t(), keyword()) :: [Value.t()]
  def solve(out, a, b, place),
    do: call(:solve, Tuple.to_list(system(out, a, b, place)), [out], [])

  defp system(out, a, b, place) do
    sides = Value.tensor(b, out.type, place)

    sides =
      if Nx.rank(b) < Nx.rank(a), do: Value.map(sides, &Tensor.new_axis(&1, -1)), else: sides

    {Value.tensor(a, out.type, place), sides}
  end

  defp flip(value, false), do: value

  defp flip(value, true),
    do:
      Value.map(
        value,
        &Tensor.transpose(&1, axes: Enum.to_list(0..(length(&1.shape) - 3)//1) ++ [-1, -2])
      )

  @doc "Runs a routine. Nx gives some real results of complex matrices a complex type."
  @spec call(atom(), [Value.t()], [Nx.Tensor.t()], keyword()) :: [Value.t()]
  def call(name, operands, outs, opts) do
    complex? = is_tuple(hd(operands))
    found = apply(Ops, name, Enum.map(operands, &Value.pack/1) ++ [[{:complex, complex?} | opts]])
    results = if is_tuple(found), do: Tuple.to_list(found), else: [found]

    Enum.zip_with(results, outs, fn result, out ->
      cond do
        not Nx.Type.complex?(out.type) -> result
        Tensor.numel(result) == Nx.size(out) -> {result, 0.0}
        true -> Value.unpack(result)
      end
    end)
  end
end
