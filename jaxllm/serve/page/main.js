import { startChat } from "./chat.js";
import { watchServer } from "./watch.js";

startChat();
watchServer();
