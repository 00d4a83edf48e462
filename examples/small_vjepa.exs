# A small V-JEPA 2 forward pass: 3D RoPE, attention blocks and a mask token.
#
#     elixir examples/small_vjepa.exs
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}], lockfile: :tenport)

defmodule SmallJepa do
  alias Tenport.{NN, Tensor}

  @heads 2

  @spec fill([pos_integer()], number()) :: Tensor.t()
  def fill(shape, s) do
    shape
    |> Tensor.iota(dtype: :f32)
    |> Tensor.multiply(0.37)
    |> Tensor.add(s)
    |> Tensor.sin()
    |> Tensor.multiply(0.3)
  end

  @spec rope(Tensor.t()) :: Tensor.t()
  def rope(x), do: NN.rope_3d(x, heads: @heads, grid: {2, 2, 2}, base: 10_000)

  @spec model(Tensor.t()) :: Tensor.t()
  def model(patches) do
    x = patches |> NN.linear(fill([16, 24], 3)) |> block(10) |> block(20)
    even = Tensor.iota([8, 1]) |> Tensor.remainder(2) |> Tensor.equal(0)
    even |> Tensor.select(fill([1, 24], 99), x) |> block(30)
  end

  defp block(x, s) do
    [q, k, v] = for i <- 1..3, do: NN.linear(x, fill([24, 24], s + i))
    attended = NN.attention(rope(q), rope(k), v, heads: @heads)
    x = Tensor.add(x, NN.linear(attended, fill([24, 24], s + 4)))
    hidden = x |> NN.linear(fill([24, 48], s + 5)) |> NN.gelu()
    Tensor.add(x, NN.linear(hidden, fill([48, 24], s + 6)))
  end
end

alias Tenport.Tensor

show = fn label, tensor ->
  values = tensor |> Tensor.flatten() |> Tensor.to_list()
  IO.puts("#{label}: #{Enum.map_join(values, " ", &:erlang.float_to_binary(&1, decimals: 6))}")
end

turned = SmallJepa.rope(SmallJepa.fill([8, 24], 1))
show.("rope, last token", Tensor.slice(turned, [7, 0], [1, 6]))
show.("rope, sum", Tensor.sum(turned))

output = Tenport.jit(&SmallJepa.model/1).(SmallJepa.fill([8, 16], 2))
show.("output, first four", Tensor.slice(output, [0, 0], [1, 4]))
show.("output, sum", Tensor.sum(output))
show.("output, norm", output |> Tensor.pow(2) |> Tensor.sum() |> Tensor.sqrt())
