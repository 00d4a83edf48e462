defmodule Tenport.Safetensors do
  @moduledoc "Weights on disk. The server reads and writes the file, so its bytes never cross the port."

  alias Tenport.{Context, Error, Handle, Request, Results, Tensor, Tree}

  @most_tensors 65_536

  @doc """
  Loads every tensor, by name. Takes `:device` and `:server`, and `:dtype`, to which the float
  tensors are converted. Booleans become `:u8`.
  """
  @spec load(Path.t(), keyword()) :: %{String.t() => Tensor.t()}
  def load(path, opts \\ []) do
    Error.options!(opts, [:device, :server, :dtype], "load")
    {connection, device} = Context.place(opts)

    {tensors, names} =
      Results.make_with(connection, @most_tensors, fn first ->
        [names, described] = Request.call(connection, ["load", first, absolute(path), device])
        {Results.types(described), names}
      end)

    names |> Enum.zip(tensors) |> Map.new() |> Tree.map(&convert(&1, opts[:dtype]))
  end

  defp convert(tensor, dtype) do
    if dtype in [nil, tensor.dtype] or tensor.dtype not in [:f16, :bf16, :f32, :f64] do
      tensor
    else
      converted = Tensor.as_type(tensor, dtype)
      Handle.free([tensor.handle])
      converted
    end
  end

  @doc "Saves a map of names to tensors. The file is replaced whole, or not at all."
  @spec save(Path.t(), %{(String.t() | atom()) => Tensor.t()}) :: :ok
  def save(path, tensors) when is_map(tensors) and not is_struct(tensors) do
    handles =
      Map.new(tensors, fn {name, tensor} -> {name!(name), Results.handle!(tensor, "save")} end)

    if map_size(handles) < map_size(tensors),
      do: Error.invalid!("save: names must differ", Map.keys(tensors))

    connection =
      if handles == %{},
        do: elem(Context.place([]), 0),
        else: Handle.connection!(Map.values(handles), "save")

    ids = Map.new(handles, fn {name, handle} -> {name, handle.id} end)
    Request.call(connection, ["save", absolute(path), ids], handles)
    :ok
  end

  def save(_path, other), do: Error.invalid!("save: expected a map of tensors", other)

  defp name!(name) when is_binary(name) or is_atom(name), do: to_string(name)
  defp name!(other), do: Error.invalid!("save: a name must be a string or an atom", other)

  # The server's working directory is the one that the VM had when the server started.
  defp absolute(path) when is_binary(path) or is_list(path), do: Path.expand(path)
  defp absolute(other), do: Error.invalid!("expected a path", other)
end
