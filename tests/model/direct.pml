/* direct.hpp */

/* A push that lands after its target has given up. Nothing can stop a rank that is under way. */
#define LATE 253

inline push() {
  yield;
  d_step {
    require(in_bounds, sent(call, rank, PEER) <= expected(call, rank, PEER));
    require(no_overwrite, kernels[PEER].epoch == epoch ||
                          kernels[PEER].epoch > epoch && kernels[PEER].has_failed);
    output(PEER, rank) = (kernels[PEER].epoch != epoch || output(PEER, rank) == POISON -> LATE :
                         (total == data(0) -> sent(call, rank, PEER) : GARBAGE))
  }
}

inline check_alarm() {
  yield;
  if
  :: alarm(rank, epoch) -> goto failed
  :: !alarm(rank, epoch)
  fi
}

#ifdef MEET_EVERY_PEER
#define meets true
#else
#define meets (!is_variable(call) || outgoing(PEER) > 0 || incoming(PEER) > 0)
#endif

inline finish_direct() {
  for_peers {
    if
    :: meets -> post_progress(1)
    :: else
    fi
  }
#ifndef NO_ALARM_AFTER_READS
  check_alarm();
#endif
  for_peers {
#ifndef NO_DIRECT_WAIT
    await(!meets || has_progress(1), skip);
#endif
#ifndef NO_ALARM_AFTER_PUSHES
    if
    :: pushes_in(call) || is_relayed(call) -> check_alarm()
    :: else
    fi;
#endif
    skip
  }
}

inline move_directly() {
  if
  :: is_relayed(call) ->
     total = data(0);
     for_ranks { yield; total = (read_input(PEER, 0) == data(0) -> total : GARBAGE) }
     for_ranks { push() }
  :: else ->
     for_peers {
       if
       :: pushes_in(call) && outgoing(PEER) > 0 -> total = read_input(rank, 0); push()
       :: !pushes_in(call) && incoming(PEER) > 0 ->
          yield;
          output(rank, PEER) = (read_input(PEER, 0) == data(0) -> incoming(PEER) : GARBAGE)
       :: else
       fi
     }
  fi;
  total = 0;
  finish_direct()
}
