defmodule Tenport.Nx.Placement do
  @moduledoc false
  # Where an op or a compiled function runs.
  #
  # Nx makes the 1 of `Nx.add(x, 1)`, and the masks of `Nx.tril`, on the default backend, wherever
  # `x` is. So a tensor that was given a place by name is committed to it, as is all that is
  # computed from it, and any other tensor is copied to where it is needed.

  alias Tenport.{Error, Tensor}
  alias Tenport.Nx.{Backend, Value}

  @doc "The place that Nx's default backend names."
  @spec default() :: keyword()
  def default do
    case Nx.default_backend() do
      {Backend, place} -> place
      _other -> []
    end
  end

  @doc "Whether a tensor that is made with these options is committed."
  @spec named?(keyword()) :: boolean()
  def named?(place), do: place != [] and place != default()

  @doc "Whether this is compile time, when a tensor may become part of a module, as no handle can."
  @spec compiling?() :: boolean()
  def compiling?,
    do: Process.get(:elixir_compiler_modules, []) != [] or Code.can_await_module_compilation?()

  @spec commit(Nx.Tensor.t(), boolean()) :: Nx.Tensor.t()
  def commit(tensor, committed?), do: %{tensor | data: %{tensor.data | committed?: committed?}}

  @doc """
  The arguments at one place, that place, and whether results are committed to it. `named` has
  what the caller said of the place.
  """
  @spec gather(list(), keyword(), atom()) :: {list(), keyword(), boolean()}
  def gather(args, named, op) do
    found = args |> resident([]) |> :lists.reverse()
    committed? = named?(named) or Enum.any?(found, & &1.committed?)

    case {places(found), named} do
      {[], _} -> {args, if(named == [], do: default(), else: named), committed?}
      {[place], []} -> {args, place, committed?}
      _ -> found |> choose(named, op) |> then(&{move(args, &1), &1, committed?})
    end
  end

  defp resident([head | tail], found), do: resident(tail, resident(head, found))
  defp resident(%Nx.Tensor{data: %{__struct__: Backend} = data}, found), do: [data | found]
  defp resident(_other, found), do: found

  defp places(found), do: found |> runs(nil, nil) |> Enum.uniq()

  # A model has hundreds of arguments, nearly always at one place.
  defp runs([], _device, _pid), do: []

  defp runs([data | rest], device, pid) do
    case Value.first(data.value) do
      %{device: ^device, handle: %{connection: %{pid: ^pid}}} -> runs(rest, device, pid)
      x -> [Value.place(x) | runs(rest, x.device, x.handle.connection.pid)]
    end
  end

  defp choose(found, [], op) do
    case candidates(found) do
      [place] -> place
      [one, other | _] -> mismatch!(op, one, other)
    end
  end

  # What the caller left out comes from the arguments.
  defp choose(found, named, _op) do
    case {named[:device], named[:server]} do
      {_, nil} ->
        Keyword.merge(hd(candidates(found)), named)

      {nil, _} ->
        {%{server: server}, device} = Tenport.Tracing.Context.place(named)
        Enum.find(candidates(found), [device: device, server: server], &(&1[:server] == server))

      _ ->
        named
    end
  end

  defp candidates(found) do
    with [] <- places(Enum.filter(found, & &1.committed?)),
         [_, _ | _] = all <- places(found) do
      # Some were made under another default. Only the server knows a device's full name.
      all -- [Value.place(Tensor.zeros([], default()))]
    end
  end

  @spec mismatch!(atom(), keyword(), keyword()) :: no_return()
  defp mismatch!(op, one, other) do
    where =
      if one[:server] == other[:server],
        do: "#{one[:device]} and #{other[:device]}",
        else: "different servers"

    Error.raise!(
      :device_mismatch,
      "#{op}: the operands are on #{where}; bring them together with Nx.backend_copy/2"
    )
  end

  defp move(args, place) when is_list(args), do: Enum.map(args, &move(&1, place))

  defp move(%Nx.Tensor{data: %{__struct__: Backend} = data} = tensor, place) do
    cond do
      Value.at?(data.value, place) -> tensor
      data.number -> Value.wrap(Value.solid(data.number, tensor.type, place), tensor)
      true -> Value.wrap(Value.move(data.value, place), tensor)
    end
  end

  defp move(other, _place), do: other
end
