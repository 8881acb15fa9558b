stages:
  shout: {uses: my_stages:shout, output: text}
