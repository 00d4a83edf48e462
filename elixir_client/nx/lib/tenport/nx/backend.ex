defmodule Tenport.Nx.Backend do
  @moduledoc """
  An `Nx.Backend` whose tensors live on a Tenport device. It takes `:device` and `:server`.

      Nx.tensor([1.0, 2.0], backend: {Tenport.Nx.Backend, device: "cuda"})

  Nothing is computed anywhere else. What Tenport lacks (8-bit floats, integers of under 8 bits,
  pointers) raises a `Tenport.Error` that names it.
  """

  @behaviour Nx.Backend

  alias Tenport.{Context, Error, Tensor, Transfer, Tree}
  alias Tenport.Nx.{Lower, Program, Value}

  defstruct [:value]

  @impl true
  def init(opts), do: Error.options!(opts, [:device, :server], "Tenport.Nx.Backend")

  @impl true
  def constant(out, number, place),
    do: Value.wrap(Lower.run(:constant, out, [number], place), out)

  @impl true
  def from_binary(out, binary, place), do: Value.wrap(Value.from_binary(binary, out, place), out)

  @impl true
  def eye(out, place), do: Value.wrap(Lower.run(:eye, out, [], place), out)

  @impl true
  def iota(out, axis, place), do: Value.wrap(Lower.run(:iota, out, [axis], place), out)

  @impl true
  def to_binary(%{data: %{value: value}, type: {_, bits}}, limit),
    do: Transfer.read(Value.pack(value).handle, "to_binary", limit * div(bits, 8))

  @impl true
  def inspect(tensor, opts) do
    limit = if opts.limit == :infinity, do: Nx.size(tensor), else: opts.limit + 1
    Nx.Backend.inspect(tensor, to_binary(tensor, limit), opts)
  end

  @impl true
  def backend_deallocate(%{data: %{value: value}}) do
    results = Enum.map(Tree.tensors(value), &Tenport.free/1)
    if :ok in results, do: :ok, else: :already_deallocated
  end

  @impl true
  def backend_copy(%{data: %{value: value}} = tensor, __MODULE__, opts) do
    {connection, device} = Context.place(opts)
    moved = Value.move(value, device: device, server: connection.server)
    Value.wrap(Value.map(moved, &Tensor.detach/1), tensor)
  end

  def backend_copy(tensor, Nx.Tensor, opts), do: backend_copy(tensor, Nx.BinaryBackend, opts)

  def backend_copy(tensor, backend, opts),
    do: backend.from_binary(tensor, to_binary(tensor, Nx.size(tensor)), opts)

  @impl true
  def backend_transfer(%{data: %{value: value}} = tensor, backend, opts) do
    if backend == __MODULE__ and at?(Value.first(value), Context.place(opts)) do
      tensor
    else
      tap(backend_copy(tensor, backend, opts), fn _ -> backend_deallocate(tensor) end)
    end
  end

  defp at?(tensor, {connection, device}),
    do: tensor.device == device and Tensor.server(tensor) == connection.server

  @impl true
  def to_batched(%{shape: shape} = out, tensor, opts) do
    {size, total} = {elem(shape, 0), elem(tensor.shape, 0)}
    count = if opts[:leftover] == :repeat, do: div(total + size - 1, size), else: div(total, size)

    Stream.map(0..(count - 1)//1, fn batch ->
      rows = min(size, total - batch * size)
      piece = Nx.slice_along_axis(tensor, batch * size, rows)

      whole =
        if rows == size,
          do: piece,
          else: Nx.concatenate([piece, Nx.slice_along_axis(tensor, 0, size - rows)])

      Value.wrap(Value.map(whole.data.value, &Tensor.detach/1), out)
    end)
  end

  @impl true
  @spec from_pointer(term(), term(), term(), keyword(), keyword()) :: no_return()
  def from_pointer(_pointer, _type, _shape, _backend_opts, _opts),
    do: no_pointers!("from_pointer")

  @impl true
  @spec to_pointer(Nx.Tensor.t(), keyword()) :: no_return()
  def to_pointer(_tensor, _opts), do: no_pointers!("to_pointer")

  @spec no_pointers!(String.t()) :: no_return()
  defp no_pointers!(name),
    do:
      Error.raise!(
        :unsupported,
        "#{name}: Tenport's data is in another process, out of a pointer's reach"
      )

  @impl true
  def block(struct, out, args, fun) do
    cond do
      not Lower.Blocks.native?(struct, args) ->
        apply(fun, [struct | args])

      is_tuple(out) ->
        wrap_all(Lower.Blocks.run(struct, Tuple.to_list(out), args, place(args)), out)

      true ->
        Value.wrap(hd(Lower.Blocks.run(struct, [out], args, place(args))), out)
    end
  end

  defp wrap_all(values, out),
    do: values |> Enum.zip_with(Tuple.to_list(out), &Value.wrap/2) |> List.to_tuple()

  @impl true
  def reduce(out, tensor, acc, opts, fun),
    do: eager(:reduce, out, [tensor, acc, opts, Program.reducer(fun, out.type)])

  @impl true
  def window_reduce(out, tensor, acc, sizes, opts, fun),
    do: eager(:window_reduce, out, [tensor, acc, sizes, opts, Program.reducer(fun, out.type)])

  for {name, arity} <- Nx.Backend.behaviour_info(:callbacks),
      not Module.defines?(__MODULE__, {name, arity}) do
    [out | args] = Macro.generate_arguments(arity, __MODULE__)

    @impl true
    def unquote(name)(unquote(out), unquote_splicing(args)),
      do: eager(unquote(name), unquote(out), unquote(args))
  end

  defp eager(op, out, args) do
    value = Lower.run(op, out, args, place(args))
    # Each Nx tensor has handles of its own, so that deallocating one leaves the others.
    Value.wrap(Value.map(value, &if(among?(args, &1), do: Tensor.detach(&1), else: &1)), out)
  end

  defp among?([head | tail], tensor), do: among?(head, tensor) or among?(tail, tensor)
  defp among?(%{data: %__MODULE__{value: {re, im}}}, tensor), do: tensor in [re, im]
  defp among?(%{data: %__MODULE__{value: value}}, tensor), do: value.handle.id == tensor.handle.id
  defp among?(_other, _tensor), do: false

  defp place(args), do: Value.place(Value.first(args))
end
