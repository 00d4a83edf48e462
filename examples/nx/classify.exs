# Bumblebee's ResNet-50 names what is in an image.
#
#     elixir examples/nx/classify.exs photo.jpg
Code.require_file("setup.exs", __DIR__)

[path] = System.argv()

{:ok, %{model: model, params: params, spec: spec}} =
  Bumblebee.load_model({:local, Example.folder("microsoft/resnet-50")})

pixels = Example.on_default_device(Tenport.call("imagenet_pixels", [Path.expand(path)]))
{_, predict} = Axon.build(model, compiler: Tenport.Nx.Compiler)
{logits, classes} = Nx.top_k(predict.(params, pixels).logits[0], k: 3)

for {logit, class} <- Enum.zip(Nx.to_list(logits), Nx.to_list(classes)),
    do: IO.puts("#{Float.round(logit, 4)} #{spec.id_to_label[class]}")
