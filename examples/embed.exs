# The cosine of two sentences under all-MiniLM-L6-v2. The first run downloads 90 MB.
#
#     elixir examples/embed.exs "one sentence" "another"
#
# Set MINILM to a folder with config.json, tokenizer.json and model.safetensors to work offline.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}],
  lockfile: :tenport,
  config: [tenport: [plugins: [Path.join(__DIR__, "embed_plugin.py")], extras: [:examples]]]
)

defmodule MiniLM do
  alias Tenport.{NN, Tensor}

  @doc "One unit vector for each row of token ids."
  @spec embed(map(), map(), Tensor.t(), Tensor.t()) :: Tensor.t()
  def embed(weights, config, ids, mask) do
    [batch, tokens] = ids.shape
    model = {weights, config}
    table = &weights["embeddings.#{&1}_embeddings.weight"]

    x =
      Tensor.take(table.("word"), ids)
      |> Tensor.add(Tensor.slice_along_axis(table.("position"), 0, tokens))
      |> Tensor.add(Tensor.slice_along_axis(table.("token_type"), 0, 1))
      |> norm(model, "embeddings")

    keys = Tensor.reshape(mask, [batch, 1, 1, tokens])

    x =
      Enum.reduce(
        0..(config["num_hidden_layers"] - 1),
        x,
        &layer(&2, model, "encoder.layer.#{&1}", keys)
      )

    # The mean over real tokens. Its scale is lost in the normalising, so a sum does.
    pooled = x |> Tensor.multiply(Tensor.new_axis(mask, -1)) |> Tensor.sum(axes: [1])

    Tensor.divide(
      pooled,
      pooled |> Tensor.pow(2) |> Tensor.sum(axes: [1], keep_axes: true) |> Tensor.sqrt()
    )
  end

  defp layer(x, {_, config} = model, name, keys) do
    [q, k, v] =
      for part <- ~w(query key value), do: dense(x, model, "#{name}.attention.self.#{part}")

    x =
      NN.attention(q, k, v, heads: config["num_attention_heads"], mask: keys)
      |> dense(model, "#{name}.attention.output.dense")
      |> Tensor.add(x)
      |> norm(model, "#{name}.attention.output")

    x
    |> dense(model, "#{name}.intermediate.dense")
    |> NN.gelu()
    |> dense(model, "#{name}.output.dense")
    |> Tensor.add(x)
    |> norm(model, "#{name}.output")
  end

  # The file has [out, in]. Under jit the transpose copies nothing.
  defp dense(x, {weights, _}, name),
    do: NN.linear(x, Tensor.transpose(weights["#{name}.weight"]), weights["#{name}.bias"])

  defp norm(x, {weights, config}, name) do
    NN.layer_norm(x,
      weight: weights["#{name}.LayerNorm.weight"],
      bias: weights["#{name}.LayerNorm.bias"],
      eps: config["layer_norm_eps"]
    )
  end
end

alias Tenport.Tensor

sentences = System.argv()

if length(sentences) != 2 do
  IO.puts(:stderr, ~s(usage: elixir examples/embed.exs "one sentence" "another"))
  System.halt(2)
end

model = System.get_env("MINILM", "sentence-transformers/all-MiniLM-L6-v2")
%{"config" => config, "weights" => path} = Tenport.call("fetch", [model])

%{"ids" => ids, "mask" => mask} =
  Tenport.call("tokenize", [model, sentences, config["max_position_embeddings"]])

weights = Tenport.Safetensors.load(path)
{:ok, %{device: device}} = Tenport.device_info()
embed = Tenport.jit(&MiniLM.embed(weights, config, &1, &2))
vectors = embed.(Tensor.to(ids, device), Tensor.to(mask, device))

IO.puts("cosine, on #{vectors.device}:")

IO.puts(
  vectors
  |> Tensor.product(axes: [0])
  |> Tensor.sum()
  |> Tensor.item()
  |> :erlang.float_to_binary(decimals: 6)
)
