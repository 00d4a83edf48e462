defmodule Tenport.LLM.Layer do
  @moduledoc """
  One layer of a decoder during one step, and the parts from which its block is made.

  `config` is a `Tenport.LLM.Config`, and `index` counts from 0. A weight has transformers' name,
  less the layer's prefix, whichever format it came from. Where they are of one type, attention's three
  projections are joined as `self_attn.qkv_proj`.
  """

  alias Tenport.{Error, NN, Tensor}
  alias Tenport.GGUF.Weight

  defstruct [:config, :index, :weights, :prefix, :cache, :step]

  @type t :: %__MODULE__{}

  @doc "A weight, such as `\"mlp.up_proj.weight\"`."
  @spec weight(t(), String.t()) :: Tensor.t() | Weight.t()
  def weight(layer, name) do
    layer.weights[layer.prefix <> name] ||
      Error.raise!(:invalid_argument, "the model has no weight #{layer.prefix}#{name}")
  end

  @doc "The linear layer of this name, with its bias if it has one."
  @spec linear(Tensor.t(), t(), String.t()) :: Tensor.t()
  def linear(x, layer, name) do
    {weight, bias} =
      {weight(layer, name <> ".weight"), layer.weights["#{layer.prefix}#{name}.bias"]}

    Error.within(layer.prefix <> name, fn ->
      y =
        if is_struct(weight, Weight),
          do: Weight.linear(x, weight),
          else: Tensor.dot(x, weight, a_axes: [-1], b_axes: [1])

      if bias, do: Tensor.add(y, bias), else: y
    end)
  end

  @doc "The RMS norm of this name."
  @spec norm(Tensor.t(), t(), String.t()) :: Tensor.t()
  def norm(x, layer, name),
    do: NN.rms_norm(x, weight: weight(layer, name <> ".weight"), eps: layer.config.eps)

  @doc "The MLP whose SiLU of one projection gates another."
  @spec gated_mlp(Tensor.t(), t()) :: Tensor.t()
  def gated_mlp(x, layer) do
    if (name = layer.config.stated["hidden_act"]) not in [nil, "silu", "swish"],
      do: Error.raise!(:unsupported, "the activation is #{Error.brief(name)}, and not silu")

    gate = x |> linear(layer, "mlp.gate_proj") |> NN.silu()
    gate |> Tensor.multiply(linear(x, layer, "mlp.up_proj")) |> linear(layer, "mlp.down_proj")
  end

  @doc """
  Self-attention with rotary positions. Also gives the layer, with this step's keys in its cache.

  `head_norm: true` normalises each head of the queries and keys. `:window` and `:scale` are as for
  `Tenport.NN.paged_attention/6`.
  """
  @spec attention(Tensor.t(), t(), keyword()) :: {Tensor.t(), t()}
  def attention(x, %{config: config, step: step} = layer, opts \\ []) do
    {norm?, opts} = Keyword.pop(opts, :head_norm)
    [q, k, v] = projections(x, layer)

    [q, k] =
      for {y, part, heads} <- [{q, "q", config.heads}, {k, "k", config.kv_heads}] do
        y = if norm?, do: head_norm(y, layer, "self_attn.#{part}_norm"), else: y
        NN.rotate(y, step.cos, step.sin, heads: heads, pairing: config.pairing)
      end

    cache =
      Enum.zip_with(layer.cache, [k, v], &Tensor.indexed_put(&1, step.slots, &2, clip: true))

    [keys, values] = cache

    y =
      NN.paged_attention(
        q,
        keys,
        values,
        step.tables,
        step.lengths,
        [heads: config.heads] ++ opts
      )

    {linear(y, layer, "self_attn.o_proj"), %{layer | cache: cache}}
  end

  defp projections(x, %{config: config} = layer) do
    if is_map_key(layer.weights, layer.prefix <> "self_attn.qkv_proj.weight") do
      sizes =
        for heads <- [config.heads, config.kv_heads, config.kv_heads],
            do: heads * config.head_size

      x |> linear(layer, "self_attn.qkv_proj") |> Tensor.split(sizes, axis: -1)
    else
      for part <- ~w(q k v), do: linear(x, layer, "self_attn.#{part}_proj")
    end
  end

  defp head_norm(x, layer, name) do
    by_head = Tensor.reshape(x, [-1, layer.config.head_size])
    by_head |> norm(layer, name) |> Tensor.reshape(x.shape)
  end
end
