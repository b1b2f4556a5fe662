// Every algorithm, for the instruction set whose file includes this one.

#include "tile.h"

#include "attention.h"
#include "encode.h"
#include "feedback.h"
#include "linear.h"
#include "experts.h"
#include "low_rank.h"
#include "rows.h"
#include "sample.h"

constexpr Path kPath = {sample, linear, attention, take, encode, swiglu, normalize, grouped, route, mix, feed_back, low_rank};
