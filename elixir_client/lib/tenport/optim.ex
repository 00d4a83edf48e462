defmodule Tenport.Optim do
  @moduledoc """
  Optimizers.

  `sgd/2` steps one parameter in eager code. `new/2`, `init/2` and `update/5` work on containers of
  tensors and keep no hidden state, so they go inside `Tenport.jit/2`:

      optimizer = Optim.new(:adamw, rate: 1.0e-3)

      step =
        Tenport.jit(fn params, state, x, y ->
          {loss, grads} = Tenport.value_and_grad(params, &NN.mse(model(&1, x), y))
          {params, state} = Optim.update(optimizer, params, grads, state)
          {loss, params, state}
        end, donate: [0, 1])

      step.(params, Optim.init(optimizer, params), x, y)
  """

  alias Tenport.{Error, Tensor, Tree}

  defstruct [:kind, :options]

  @type t :: %__MODULE__{kind: :sgd | :adamw, options: keyword()}
  @type state :: %{step: Tensor.t(), slots: [Tree.t()]}

  @options %{
    sgd: [:rate, :momentum, :weight_decay],
    adamw: [:rate, :beta1, :beta2, :eps, :weight_decay]
  }

  use Tenport.OpTable, "Optim"

  @doc "One step on a parameter, by its gradient. Gives a new parameter that has no gradient yet."
  @spec sgd(Tensor.t(), keyword()) :: Tensor.t()
  def sgd(parameter, opts),
    do: parameter |> sgd_step(Tensor.grad(parameter), opts) |> Tensor.parameter()

  @doc """
  Describes an optimizer. `:sgd` takes `:rate`, `:momentum` and `:weight_decay`. `:adamw` takes
  `:rate`, `:beta1`, `:beta2`, `:eps` and `:weight_decay`, with the defaults of `adamw_step/5`.
  """
  @spec new(:sgd | :adamw, keyword()) :: t()
  def new(kind, opts \\ []) do
    allowed = @options[kind] || Error.invalid!("the optimizer must be :sgd or :adamw", kind)
    %__MODULE__{kind: kind, options: Error.options!(opts, allowed, kind)}
  end

  @doc "The state before the first step. It is kept in f32, or in f64 for f64 weights."
  @spec init(t(), Tree.t()) :: state()
  def init(%__MODULE__{} = optimizer, params) do
    first = List.first(Tree.tensors(params)) || Error.invalid!("init: expected tensors", params)
    slot = &zeros(&1, &1.shape, if(&1.dtype == :f64, do: :f64, else: :f32))

    %{
      step: zeros(first, [], :s32),
      slots: for(_ <- 1..slots(optimizer)//1, do: Tree.map(params, slot))
    }
  end

  defp zeros(beside, shape, dtype),
    do: Tensor.zeros(shape, dtype: dtype, device: beside.device, server: Tensor.server(beside))

  defp slots(%{kind: :adamw}), do: 2
  defp slots(%{options: options}), do: if(options[:momentum], do: 1, else: 0)

  @doc "One step. `rate:` overrides the optimizer's; it may be a number or a scalar tensor."
  @spec update(t(), Tree.t(), Tree.t(), state(), keyword()) :: {Tree.t(), state()}
  def update(%__MODULE__{} = optimizer, params, grads, %{step: step, slots: slots}, opts \\ []) do
    options = Keyword.merge(optimizer.options, Error.options!(opts, [:rate], "update"))
    step = Tensor.add(step, 1)
    {columns, template} = Tree.unzip([params, grads | slots])

    [params | slots] =
      columns
      |> Enum.zip_with(&one(optimizer.kind, &1, step, options))
      |> Enum.zip_with(&Tree.fill(template, &1))

    {params, %{step: step, slots: slots}}
  end

  defp one(:sgd, [w, g], _step, options), do: [sgd_step(w, g, options)]
  defp one(:sgd, [w, g, v], _step, options), do: Tuple.to_list(momentum_step(w, g, v, options))

  defp one(:adamw, [w, g, m, v], step, options),
    do: Tuple.to_list(adamw_step(w, g, m, v, [{:step, step} | options]))
end
