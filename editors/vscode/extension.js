// Starts `hocket lsp` when a .coll file is opened.

const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

/** @type {LanguageClient | undefined} */
let client;

exports.activate = () => {
  const [command, ...args] = workspace.getConfiguration("hocket").get("server");
  client = new LanguageClient("Hocket", { command, args }, { documentSelector: ["coll"] });
  return client.start();
};

exports.deactivate = () => client?.stop();
