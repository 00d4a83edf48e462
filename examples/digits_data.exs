defmodule Digits do
  @doc "`{training, held_out}`. A row is `{pixels, digit}`, with 64 pixels from 0 to 1."
  @spec load() :: {[{[float()], 0..9}], [{[float()], 0..9}]}
  def load do
    :rand.seed(:exsss, 2026)

    lines =
      __DIR__
      |> Path.join("data/digits.csv.gz")
      |> File.read!()
      |> :zlib.gunzip()
      |> String.split()

    rows =
      for line <- lines do
        {pixels, [digit]} =
          line |> String.split(",") |> Enum.map(&String.to_integer/1) |> Enum.split(64)

        {Enum.map(pixels, &(&1 / 16)), digit}
      end

    rows |> Enum.shuffle() |> Enum.split(-360)
  end
end
