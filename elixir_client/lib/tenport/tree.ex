defmodule Tenport.Tree do
  @moduledoc """
  Containers of tensors: lists, tuples, maps and structs, nested to any depth.
  """

  import Tenport.Dtype, only: [is_value: 1]
  alias Tenport.Error

  @typedoc "A tensor, or a container of them. Anything else in it is carried along."
  @type t :: term()

  @doc "Applies `fun` to each tensor."
  @spec map(t(), (Tenport.Tensor.t() -> term())) :: t()
  def map(tree, fun) do
    {tensors, template} = split(tree, false)
    fill(template, Enum.map(tensors, fun))
  end

  @doc "Applies `fun` to each list of corresponding tensors in containers of one structure."
  @spec zip_with([t(), ...], ([Tenport.Tensor.t()] -> term())) :: t()
  def zip_with(trees, fun) do
    {columns, template} = unzip(trees)
    fill(template, Enum.zip_with(columns, fun))
  end

  @doc false
  @spec unzip([t(), ...]) :: {[[Tenport.Tensor.t()]], term()}
  def unzip(trees) do
    {columns, [template | others]} = trees |> Enum.map(&split(&1, false)) |> Enum.unzip()

    if Enum.any?(others, &(&1 !== template)) do
      outlines = Enum.map_join(trees, " and ", fn tree -> Error.brief(map(tree, & &1.shape)) end)
      Error.raise!(:shape_mismatch, "the containers differ in structure: #{outlines}")
    end

    {columns, template}
  end

  @doc """
  The tensors by name, as `Tenport.Safetensors.save/3` takes them. A name is the keys and positions
  that lead to the tensor, joined by dots: `"blocks.0.weight"`. A lone tensor is `"tensor"`.
  """
  @spec flatten(t()) :: %{String.t() => Tenport.Tensor.t()}
  def flatten(tree) do
    {tensors, template} = split(tree, false)
    Map.new(Enum.zip(names(template), tensors))
  end

  @doc "The inverse of `flatten/1`: `like`, with each tensor replaced by the one of its name."
  @spec unflatten(t(), %{String.t() => Tenport.Tensor.t()}) :: t()
  def unflatten(like, named) do
    {_, template} = split(like, false)
    fill(template, Enum.map(names(template), &named!(named, &1)))
  end

  defp named!(named, name),
    do:
      named[name] ||
        Error.raise!(:invalid_argument, "unflatten: no tensor is named #{inspect(name)}")

  @doc false
  # The name of each leaf of a template, in order.
  @spec names(term()) :: [String.t()]
  def names(:leaf), do: ["tensor"]

  def names(template) do
    names = template |> paths() |> Enum.map(&Enum.join(&1, "."))

    case names -- Enum.uniq(names) do
      [] -> names
      [name | _] -> Error.raise!(:invalid_argument, "two tensors are named #{inspect(name)}")
    end
  end

  defp paths(:leaf), do: [[]]
  defp paths({:fixed, _}), do: []
  defp paths({:tuple, items}), do: items |> Enum.with_index(&{&2, &1}) |> branches()
  defp paths({:map, keys, items}), do: keys |> Enum.zip(items) |> branches()

  defp paths(items) do
    pairs = for {:tuple, [{:fixed, key}, item]} <- items, is_atom(key), do: {key, item}
    keyword? = map_size(Map.new(pairs)) == length(items)
    if keyword?, do: branches(pairs), else: paths({:tuple, items})
  end

  defp branches(pairs), do: for({key, item} <- pairs, path <- paths(item), do: [key(key) | path])

  defp key(key) when is_atom(key) or is_binary(key), do: to_string(key)
  defp key(key), do: inspect(key, limit: :infinity, charlists: :as_lists)

  @doc "Every tensor that `term` holds, even inside a closure."
  @spec tensors(term()) :: [Tenport.Tensor.t()]
  def tensors(term), do: term |> find([]) |> Enum.reverse()

  defp find(%{__struct__: Tenport.Tensor} = tensor, found), do: [tensor | found]
  defp find([head | tail], found), do: find(tail, find(head, found))
  defp find(tuple, found) when is_tuple(tuple), do: find(Tuple.to_list(tuple), found)
  defp find(map, found) when is_map(map), do: find(:maps.to_list(map), found)
  defp find(fun, found) when is_function(fun), do: find(Function.info(fun, :env), found)
  defp find(_other, found), do: found

  @doc false
  # The leaves (tensors, and numbers if `numbers?`), and a template of all the rest. For `jit`, which
  # gives an atom, a number is a leaf tagged `:scalar` if that is `:scalars` and otherwise `:fixed`,
  # and whatever else may hide numbers or handles is one tagged `:fixed`. A function says which
  # structs are leaves too.
  @spec split(t(), boolean() | :scalars | :fixed | :results | (struct() -> boolean())) ::
          {list(), term()}
  def split(tree, numbers?) do
    {template, leaves} = split(tree, numbers?, [])
    {:lists.reverse(leaves), template}
  end

  defp split(%{__struct__: Tenport.Tensor} = tensor, _, leaves), do: {:leaf, [tensor | leaves]}
  defp split(number, true, leaves) when is_value(number), do: {:leaf, [number | leaves]}
  defp split(n, :scalars, leaves) when is_value(n), do: {:leaf, [{:scalar, n} | leaves]}

  defp split(n, mode, leaves) when is_value(n) and mode in [:fixed, :results],
    do: {:leaf, [{:fixed, n} | leaves]}

  defp split(list, numbers?, leaves) when length(list) >= 0, do: each(list, numbers?, leaves, [])

  defp split(tuple, numbers?, leaves) when is_tuple(tuple) do
    {items, leaves} = each(Tuple.to_list(tuple), numbers?, leaves, [])
    {{:tuple, items}, leaves}
  end

  defp split(map, numbers?, leaves) when is_map(map) do
    cond do
      is_function(numbers?) and is_struct(map) and numbers?.(map) ->
        {:leaf, [map | leaves]}

      is_struct(map) and find(map, []) == [] ->
        opaque(map, numbers?, leaves)

      true ->
        {keys, values} = columns(map, numbers?)
        {items, leaves} = each(values, numbers?, leaves, [])
        {{:map, keys, items}, leaves}
    end
  end

  defp split(other, numbers?, leaves) when is_function(other) or is_list(other),
    do: opaque(other, numbers?, leaves)

  defp split(other, _, leaves), do: {{:fixed, other}, leaves}

  # Two large maps with the same keys may list them differently. As arguments of `jit`, they then
  # only get a trace each, which is not worth a sort on every call.
  defp columns(map, mode) when mode in [:scalars, :fixed], do: {Map.keys(map), Map.values(map)}
  defp columns(map, _), do: map |> :maps.iterator(:ordered) |> :maps.to_list() |> :lists.unzip()

  defp opaque(term, numbers?, leaves) when numbers? not in [:scalars, :fixed, :results],
    do: {{:fixed, term}, leaves}

  defp opaque(term, _, leaves), do: {:leaf, [{:fixed, term} | leaves]}

  defp each([], _, leaves, items), do: {:lists.reverse(items), leaves}

  defp each([head | tail], numbers?, leaves, items) do
    {item, leaves} = split(head, numbers?, leaves)
    each(tail, numbers?, leaves, [item | items])
  end

  @doc false
  @spec fill(term(), list()) :: t()
  def fill(template, leaves), do: template |> place(leaves) |> elem(0)

  defp place(:leaf, [leaf | rest]), do: {leaf, rest}
  defp place({:fixed, term}, leaves), do: {term, leaves}
  defp place(items, leaves) when is_list(items), do: :lists.mapfoldl(&place/2, leaves, items)

  defp place({:tuple, items}, leaves) do
    {values, leaves} = place(items, leaves)
    {List.to_tuple(values), leaves}
  end

  defp place({:map, keys, items}, leaves) do
    {values, leaves} = place(items, leaves)
    {:maps.from_list(:lists.zip(keys, values)), leaves}
  end
end
