// The page's entry point. Each panel sets itself up when it is imported.

import "header";
import "source";
import "timeline";
import "chunks";
import "topology";
import "details";

import { chunkFocus, setFocus } from "focus";
import { OUTPUT, schedule } from "schedule";

if (schedule.fault) setFocus(chunkFocus(OUTPUT, schedule.fault.rank, schedule.fault.chunk));
