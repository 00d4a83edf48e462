#!/usr/bin/env escript
%% Tenport from Erlang. ERL_LIBS must hold Elixir's lib folder and the compiled client's.
-define(T, 'Elixir.Tenport.Tensor').

main(_) ->
    {ok, _} = application:ensure_all_started(tenport),
    X = ?T:new([[1.0, 2.0], [3.0, 4.0]]),
    Sums = 'Elixir.Tenport':jit(fun(M) -> ?T:sum(?T:matmul(M, M), [{axes, [0]}]) end),
    io:format("~p~n", [?T:to_list(Sums(X))]),
    try ?T:reshape(X, [3])
    catch error:#{code := Code, message := Message} -> io:format("~p: ~ts~n", [Code, Message])
    end.
