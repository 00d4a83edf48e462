defmodule Tenport.Nx.Compiler do
  @moduledoc """
  An `Nx.Defn.Compiler` that runs on Tenport.

      Nx.Defn.jit(&model/2, compiler: Tenport.Nx.Compiler, device: "cuda")

  A function is traced and sent once for each set of shapes and types. `Nx.Defn.compile/3` also
  builds its kernels, for the device that the options name or else for the default one.

    * `:device`, `:server` - where to run. Arguments that are elsewhere are copied there. By default
      it runs where its arguments are, or else on the default device.
    * `:hooks` - as for any compiler. Hooks and `io_call`s run in the calling process.

  An argument that is marked by `Nx.donatable/1` is donated, as by `Tenport.jit/2`.

  Any other option is refused, but for those that `Nx.Serving` and Axon pass along.
  """

  @behaviour Nx.Defn.Compiler

  alias Nx.Defn.Composite
  alias Tenport.Error
  alias Tenport.Nx.{Backend, Cache, Captures, Instruction, Placement, Program, Report, Stages}
  alias Tenport.Tracing.Context

  # Nx and Axon hand a compiler their own options too.
  @passed_along ~w(compiler on_conflict batch_keys garbage_collect debug mode print_values
                   global_layer_options raise_on_none)a

  @impl true
  def __jit__(key, vars, fun, args_list, opts) do
    named = place!(opts)

    if Placement.compiling?(),
      do: Nx.Defn.Evaluator.__jit__(key, vars, fun, args_list, opts),
      else: run(fetch(key, vars, fun, hooks(opts)), args_list, named, hooks(opts))
  end

  @impl true
  def __compile__(key, vars, fun, opts) do
    {named, hooks} = {place!(opts), hooks(opts)}

    if Placement.compiling?() do
      Nx.Defn.Evaluator.__compile__(key, vars, fun, opts)
    else
      entry = fetch(key, vars, fun, hooks)
      if not Context.inside_trace?(), do: precompile(entry.stages, named)
      &run(entry, &1, named, hooks)
    end
  end

  defp hooks(opts), do: opts[:hooks] || %{}

  # Templates do not say where the arguments will be. So what the default device cannot run is
  # left for the call, which may be on another.
  defp precompile(stages, []),
    do: Error.attempt(fn -> Stages.precompile(stages, Placement.default()) end)

  defp precompile(stages, named), do: Stages.precompile(stages, named)

  defp fetch(key, vars, fun, hooks) do
    names = if Report.tracing?(), do: :none, else: Map.keys(hooks)

    Cache.fetch(
      {Captures.identity(key), Enum.map(vars, &Program.outline/1), names},
      &Captures.current?(&1.versions),
      fn ->
        result = fun.(vars)
        params = Composite.flatten_list(vars)
        program = Program.new(params, [result], names)
        stages = Stages.new(program, donated(params, program))

        read =
          MapSet.new(Instruction.ids(Instruction.free(program.instructions, program.outputs)))

        %{
          stages: stages,
          used: Enum.map(stages.params, &(&1 in read)),
          ids: Enum.filter(stages.params, &(&1 in read)),
          outline: Program.outline(result),
          versions: Captures.versions(key, numerical_modules())
        }
      end
    )
  end

  # A call that fails gives up nothing, which one in several stages could not promise. An argument
  # that is also a result is not written to.
  defp donated(params, program) do
    whole? = not Enum.any?(program.instructions, &Instruction.calls_back?/1)
    results = Instruction.ids(program.outputs)

    for {%{donatable?: true}, %{data: {:ref, id}} = operand} <- Enum.zip(params, program.params),
        whole? and id not in results,
        do: operand
  end

  defp run(%{stages: stages, used: used, ids: ids, outline: outline}, args_list, named, hooks) do
    Report.check!(stages)

    Enum.map(args_list, fn args ->
      {tensors, place, committed?} = Placement.gather(realised(args, used), named, :defn)
      env = :maps.from_list(:lists.zipwith(&{&1, value(&2, place)}, ids, tensors))
      Stages.run(stages, env, outline, %{place: place, committed?: committed?, hooks: hooks})
    end)
  end

  defp realised([arg | args], [true | used]), do: [arg.() | realised(args, used)]
  defp realised([_ | args], [false | used]), do: realised(args, used)
  defp realised([], []), do: []

  # `Placement.gather/3` has already moved those on this backend.
  defp value(%Nx.Tensor{data: %Backend{value: value}}, _place), do: value
  defp value(other, place), do: Stages.argument(other, place)

  # A trace does not tell whom it called, so a program is stale once any of these is compiled again.
  defp numerical_modules do
    loaded = :erlang.loaded()
    scan = fn -> {loaded, Enum.filter(loaded, &Captures.defn?/1)} end
    elem(Cache.fetch(:modules, &(elem(&1, 0) == loaded), scan), 1)
  end

  defp place!(opts) do
    opts
    |> Keyword.drop(@passed_along)
    |> Error.options!([:device, :server, :hooks], "Tenport.Nx.Compiler")
    |> Keyword.delete(:hooks)
    |> Backend.init()
  end

  @doc "One partition for each device of the kind that `:device`, or the default device, is."
  @impl true
  def __partitions_options__(opts) do
    server = Keyword.take(opts, [:server])
    {_, device} = Context.place(place!(opts))
    info = Tenport.Calls.Device.ask("device_info", device, server)
    for name <- alike(info, server), do: Keyword.put(opts, :device, name)
  end

  # WebGPU's adapters may differ as much as a GPU does from software, so only the same model counts.
  defp alike(%{api: api, device_name: model}, server) do
    for %{api: ^api, device_name: ^model} = info <- Tenport.Calls.Device.ask("devices", server),
        do: info.device
  end

  defp alike(%{device: device}, server) do
    kind = device |> String.split(":") |> hd()
    Enum.filter(Tenport.Calls.Device.ask("info", server).devices, &String.starts_with?(&1, kind))
  end

  @impl true
  def __to_backend__(opts), do: {Backend, place!(opts)}
end
