<!-- Apicurio's POMs name other repositories. Maven Central has all that the build needs, so they are never asked. -->
<settings>
  <mirrors>
    <mirror>
      <id>nowhere</id>
      <mirrorOf>*,!central</mirrorOf>
      <url>file:///nowhere</url>
    </mirror>
  </mirrors>
</settings>
