# The cosine of two sentences under all-MiniLM-L6-v2. The first run downloads 90 MB.
#
#     elixir examples/embed.exs "one sentence" "another"
#
# Set MINILM to a folder with config.json, tokenizer.json and model.safetensors to work offline.
Mix.install([{:tenport, path: Path.expand("../elixir_client", __DIR__)}],
  lockfile: :tenport,
  config: [tenport: [plugins: [Path.join(__DIR__, "hub_plugin.py")], extras: [:examples]]]
)

Code.require_file("minilm.exs", __DIR__)
alias Tenport.Tensor

sentences = System.argv()

if length(sentences) != 2 do
  IO.puts(:stderr, ~s(usage: elixir examples/embed.exs "one sentence" "another"))
  System.halt(2)
end

folder =
  System.get_env("MINILM") || Tenport.call("fetch", ["sentence-transformers/all-MiniLM-L6-v2"])

config = Tenport.call("config", [folder])

%{"ids" => ids, "mask" => mask} =
  Tenport.call("tokenize", [folder, sentences, config["max_position_embeddings"]])

weights = Tenport.Safetensors.load(Path.join(folder, "model.safetensors"))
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
