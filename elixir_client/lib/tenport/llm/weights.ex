defmodule Tenport.LLM.Weights do
  @moduledoc false
  # A model's weights under transformers' names, from safetensors or GGUF.

  alias Tenport.{Error, GGUF, Safetensors, Tensor}
  alias Tenport.GGUF.Weight
  alias Tenport.LLM.Config

  @from_gguf %{
    "token_embd" => "model.embed_tokens",
    "output_norm" => "model.norm",
    "output" => "lm_head",
    "blk" => "model.layers",
    "attn_norm" => "input_layernorm",
    "ffn_norm" => "post_attention_layernorm",
    "attn_q" => "self_attn.q_proj",
    "attn_k" => "self_attn.k_proj",
    "attn_v" => "self_attn.v_proj",
    "attn_output" => "self_attn.o_proj",
    "attn_q_norm" => "self_attn.q_norm",
    "attn_k_norm" => "self_attn.k_norm",
    "ffn_gate" => "mlp.gate_proj",
    "ffn_up" => "mlp.up_proj",
    "ffn_down" => "mlp.down_proj"
  }

  @spec load(Path.t(), Config.t(), atom(), keyword()) :: %{String.t() => struct()}
  def load(path, config, dtype, place) do
    for index <- 0..(config.layers - 1), reduce: read(path, config, dtype, place) do
      weights -> join(weights, "model.layers.#{index}.self_attn")
    end
  end

  # The compiler would join these three products too, but would keep a second copy of their weights.
  defp join(weights, prefix) do
    [matrices, biases] =
      for kind <- ~w(weight bias), do: for(x <- ~w(q k v), do: "#{prefix}.#{x}_proj.#{kind}")

    case {Enum.uniq(Enum.map(matrices, &kind(weights[&1]))),
          Enum.uniq(Enum.map(biases, &is_map_key(weights, &1)))} do
      {[kind], [biased?]} when kind != nil ->
        weights = stacked(weights, matrices, "#{prefix}.qkv_proj.weight")
        if biased?, do: stacked(weights, biases, "#{prefix}.qkv_proj.bias"), else: weights

      _ ->
        weights
    end
  end

  # Weights of one kind can be joined. A packed one must end with a whole strip of outputs.
  defp kind(%Tensor{dtype: dtype}), do: dtype

  defp kind(%Weight{type: type, shape: [outputs, inputs]}) when rem(outputs, 32) == 0,
    do: {type, inputs}

  defp kind(_other), do: nil

  defp stacked(weights, names, name) do
    {parts, weights} = Enum.map_reduce(names, weights, &Map.pop!(&2, &1))
    whole = concatenate(parts)
    Enum.each(Tenport.Tree.tensors(parts), &Tenport.free/1)
    Map.put(weights, name, whole)
  end

  defp concatenate([%Weight{shape: [_, inputs]} = first | _] = parts) do
    outputs = Enum.sum(Enum.map(parts, &hd(&1.shape)))
    %{first | blocks: Tensor.concatenate(Enum.map(parts, & &1.blocks)), shape: [outputs, inputs]}
  end

  defp concatenate(parts), do: Tensor.concatenate(parts)

  defp read(path, %{format: :gguf}, dtype, place) do
    names = Map.keys(GGUF.describe(path, server: place[:server]).tensors)
    {exact, others} = Enum.split_with(names, &(&1 == "rope_freqs.weight"))
    weights = GGUF.load(path, [only: others, dtype: on_reading(dtype, place)] ++ place)
    divisors = if exact == [], do: %{}, else: GGUF.load(path, [only: exact] ++ place)
    Enum.into(weights, divisors, fn {name, x} -> {renamed(name), settled(x, dtype)} end)
  end

  defp read(path, config, dtype, place) do
    block = block_size!(config.stated["quantization_config"])
    all = MapSet.new(Safetensors.names(path, server: place[:server]))
    unused = if config.stated["tie_word_embeddings"], do: ["lm_head.weight"], else: []
    read = &Safetensors.load(path, [only: &1, dtype: &2] ++ place)[&1]

    # One request for each, so that other callers have their turns.
    for name <- all,
        String.ends_with?(name, [".weight", ".bias"]),
        name not in unused,
        into: %{} do
      case Enum.find([name <> "_scale", name <> "_scale_inv"], &(&1 in all)) do
        nil ->
          {name, settled(read.(name, on_reading(dtype, place)), dtype)}

        scale ->
          {name,
           Tenport.scope(fn -> scaled(read.(name, nil), read.(scale, :f32), block, dtype) end)}
      end
    end
  end

  defp renamed(name),
    do: Enum.map_join(String.split(name, "."), ".", &Map.get(@from_gguf, &1, &1))

  # The CPU widens a half matrix as it multiplies, which gives the same and reads half as much.
  defp on_reading(dtype, place), do: if(dtype != :f32 or place[:device] != "cpu", do: dtype)

  defp settled(%Tensor{shape: [_, _], dtype: half} = x, :f32) when half in [:bf16, :f16], do: x
  defp settled(%Tensor{dtype: own} = x, dtype) when own != dtype, do: Tensor.as_type(x, dtype)
  defp settled(weight, _dtype), do: weight

  # Nil if the weights are not FP8, and `:even` if their scales divide them evenly.
  defp block_size!(nil), do: nil

  defp block_size!(%{"quant_method" => method} = stated) when method in ~w(fp8 fbgemm_fp8),
    do: stated["weight_block_size"] || :even

  defp block_size!(%{"format" => "float-quantized"} = stated) do
    groups = Map.values(stated["config_groups"] || %{})
    Enum.find_value(groups, :even, & &1["weights"]["block_structure"])
  end

  defp block_size!(stated) do
    method = if is_map(stated), do: Map.take(stated, ["quant_method", "format"]), else: stated

    Error.raise!(
      :unsupported,
      "it is quantised as #{Error.brief(method)}; use FP8 or a GGUF file"
    )
  end

  defp scaled(%{shape: [rows, _]} = weight, scale, block, dtype) do
    scale = if match?([_, _], scale.shape), do: scale, else: Tensor.reshape(scale, [-1, 1])
    place = [device: weight.device, server: Tensor.server(weight)]

    spread =
      for {{size, count}, axis} <- Enum.with_index(Enum.zip(weight.shape, scale.shape)),
          count not in [1, size],
          reduce: scale do
        scale ->
          step = if is_list(block), do: Enum.at(block, axis), else: max(div(size, count), 1)

          if div(size + step - 1, step) != count,
            do:
              Error.invalid!("the scales of a weight of #{rows} rows do not fit it", scale.shape)

          Tensor.take(scale, Tensor.quotient(Tensor.iota([size], place), step), axis: axis)
      end

    weight |> Tensor.multiply(spread) |> Tensor.as_type(dtype)
  end
end
